"""Give it many related small tasks, and it learns a new one from a few points."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from .evaluation.metrics import Report as Report
    from .evaluation.verdict import verdict as verdict
    from .experiments import example_file as example_file
    from .experiments import experiment as experiment
    from .learner.adapted_model import Fit as Fit
    from .learner.estimators import ANIL as ANIL
    from .learner.estimators import FOMAML as FOMAML
    from .learner.estimators import MAML as MAML
    from .learner.estimators import MetaSGD as MetaSGD
    from .learner.estimators import ProtoNet as ProtoNet
    from .learner.estimators import Reptile as Reptile
    from .learner.estimators import load as load
    from .models import PrototypeClassifier as PrototypeClassifier
    from .models import convnet as convnet
    from .models import mlp as mlp
    from .models import textbook_network as textbook_network
    from .playground import explore as explore
    from .tables.tasks import TableTasks as TableTasks
    from .tasks.base import Tasks as Tasks
    from .tasks.classes import ClassificationTasks as ClassificationTasks
    from .tasks.images import ImageTasks as ImageTasks
    from .tasks.sine import SineTasks as SineTasks
    from .tasks.sine import sample_points as sample_points
    from .utils.validation import ReptileError as ReptileError
else:
    # Names load on first use, so that importing the package does not import TensorFlow.
    _HOMES = {
        "learner.adapted_model": ["Fit"],
        "utils.validation": ["ReptileError"],
        "evaluation.metrics": ["Report"],
        "experiments": ["example_file", "experiment"],
        "evaluation.verdict": ["verdict"],
        "models": ["PrototypeClassifier", "convnet", "mlp", "textbook_network"],
        "playground": ["explore"],
        "learner.estimators": ["ANIL", "FOMAML", "MAML", "MetaSGD", "ProtoNet", "Reptile", "load"],
        "tasks.base": ["Tasks"],
        "tasks.classes": ["ClassificationTasks"],
        "tasks.images": ["ImageTasks"],
        "tasks.sine": ["SineTasks", "sample_points"],
        "tables.tasks": ["TableTasks"],
    }
    __all__ = [name for names in _HOMES.values() for name in names]

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f".{module}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
