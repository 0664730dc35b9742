# Any Python with the venv module. It only installs uv, which finds or downloads the version in .python-version.
PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
UV := "$(CURDIR)/.uv/bin/uv"
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
LAB_ROOT ?= .
NB ?= nbs/index.ipynb $(wildcard nbs/api/*.ipynb nbs/api/*/*.ipynb nbs/tutorials/*.ipynb nbs/guide/*.ipynb)
INSTALL = $(UV) pip install --quiet --python .venv --compile-bytecode --constraints constraints.txt
PYTEST = $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder $(PYTEST_OPTIONS)

.PHONY: demo install lab export check test test-slow docs test-site test-package refresh bench hooks

demo: .venv/.package
	$(BIN)/reptile-nb sine

# The command runs outside the checkout: inside it, pyenv refuses to start Python unless it has the version in .python-version.
.uv/bin/uv:
	@mkdir -p .uv
	@(cd / && $(PYTHON) -m venv "$(CURDIR)/.uv" && "$(CURDIR)/.uv/bin/python" -m pip install -c "$(CURDIR)/constraints.txt" uv) \
	  >.uv/setup.log 2>&1 || \
	  { echo "Cannot install uv: install Python 3 with its venv module, and check that pip reaches PyPI (details: .uv/setup.log)." >&2; exit 1; }

# The version is part of the target's name, so an environment of another Python is replaced.
.venv/.python-$(PYTHON_VERSION): | .uv/bin/uv
	@UV_HTTP_CONNECT_TIMEOUT=5 UV_HTTP_RETRIES=0 $(UV) venv --clear --seed --python $(PYTHON_VERSION) .venv >.uv/setup.log 2>&1 || \
	  { echo "Install Python $(PYTHON_VERSION), which TensorFlow needs: uv could not find or download it (details: .uv/setup.log)." >&2; exit 1; }
	@touch $@

.venv/.package: .venv/.python-$(PYTHON_VERSION) pyproject.toml constraints.txt | .uv/bin/uv
	@echo "Installing reptile_nb in .venv"
	@$(INSTALL) --editable .
	@touch $@

.venv/.dev: .venv/.python-$(PYTHON_VERSION) pyproject.toml constraints.txt | .uv/bin/uv
	@echo "Installing reptile_nb and its development tools in .venv"
	@$(INSTALL) --editable ".[dev]"
	@touch .venv/.package $@

install: .venv/.dev

lab: install
	PYTHONPATH="$(CURDIR)/tools" $(BIN)/jupyter lab --ip=127.0.0.1 --notebook-dir=$(LAB_ROOT) \
	  --ContentsManager.pre_save_hook=clean_outputs.clean_before_save --LabApp.default_url=/lab/tree/nbs/tutorials/01_textbook.ipynb $(LAB_OPTIONS)

export: install
	$(BIN)/python tools/export.py $(if $(filter 1,$(OVERWRITE)),--overwrite)

# One notebook: make check NB=nbs/api/train/meta_gradients.ipynb
NOTEBOOKS_WITH_CODE = $(shell grep -l '"cell_type": "code"' $(NB:./%=%))
check: export
	$(BIN)/ruff check $(NB)
	$(if $(NOTEBOOKS_WITH_CODE),$(BIN)/pytest --quiet -m "" $(NOTEBOOKS_WITH_CODE:nbs/%.ipynb="tests/test_notebooks.py::test_notebook_runs[%]"))

test: install
	$(BIN)/ruff check
	$(BIN)/mypy
	$(PYTEST)

test-slow: install
	$(PYTEST) -m slow

docs: install
	@command -v quarto >/dev/null || { echo "make docs needs Quarto on the PATH: see https://quarto.org/docs/get-started" >&2; exit 1; }
	rm -rf _proc
	$(BIN)/python tools/reference.py
	$(BIN)/nbdev-docs
	$(BIN)/python tools/offline.py
	$(BIN)/python tools/links.py
	$(BIN)/python tools/search.py
	$(BIN)/python tools/downloads.py

test-site: docs
	$(PYTEST) -m browser

test-package: install
	$(PYTEST) -m package

refresh: install
	for notebook in $(NB); do REPTILE_STILL=1 $(BIN)/jupyter execute --inplace $$notebook || exit; done
	@$(MAKE) --no-print-directory export

bench: install
	$(INSTALL) --editable ".[peers]"
	$(UV) venv --quiet --clear .venv/statsforecast # it needs pandas 2
	$(UV) pip install --quiet --python .venv/statsforecast statsforecast==2.1.1
	$(UV) venv --quiet --clear .venv/setfit
	$(UV) pip install --quiet --python .venv/setfit setfit==1.2.0
	@$(MAKE) --no-print-directory refresh NB="$(sort $(wildcard nbs/benchmarks/*.ipynb))"

hooks: install
	git config merge.nbdev-merge.driver '"$(CURDIR)/$(BIN)/nbdev-merge" %O %A %B %P'
