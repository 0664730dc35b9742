"""Rank reference entries first in the built site's search.

Quarto's search, Fuse.js, scores only titles, headings and text, so a chapter's heading would outrank the reference entry
for the same term. This script adds fields to the reference's records in the search index, and patches Quarto's script to
weight those fields most and to treat a hyphen as a space.
"""

import json
import re
from pathlib import Path
from typing import Any

from reference import (
    PUBLIC_OBJECTS,
    RESULT_CLASSES,
    get_documented_members,
    get_summary,
    parse_docstring,
    parse_entries,
)

INDEX_PATH = Path("_docs/search.json")
SCRIPT_PATH = Path("_docs/site_libs/quarto-search/quarto-search.js")

# Fuse.js uses the weights as exponents of scores below 1, and those much above Quarto's 20, 20 and 10 underflow. Quarto's
# three fields are therefore scaled down by 100.
FIELD_WEIGHTS = {
    "names": 10,
    "summary": 10,
    "parameter_descriptions": 8,
    "result_summary": 5,  # a result class ranks below the function that returns it
    "title": 0.2,
    "section": 0.2,
    "text": 0.1,
}
FIELD_GETTER = (
    '(record, [field]) => [record[field] ?? []].flat().map((text) => text.replaceAll("-", " "))'  # JavaScript
)


def get_first_sentence(obj: Any) -> str:
    "Return the first sentence of the docstring of `obj`, without backticks."
    first_sentence, _, _ = get_summary(obj).partition(". ")
    return first_sentence.replace("`", "")


def get_parameter_descriptions(obj: Any) -> dict[str, str]:
    "Return the description of each parameter in the docstring of `obj`, by name, as one line without backticks."
    descriptions = {}
    for entry in parse_entries(parse_docstring(obj).get("Parameters", "")):
        for name in entry.names:
            descriptions[name] = " ".join(entry.description.replace("`", "").split())
    return descriptions


def build_ranking_fields(title: str, section: str) -> dict[str, Any]:
    "Return the additional index fields for `section` of the reference page `title`. The introduction's `section` is empty."
    obj = PUBLIC_OBJECTS[title]
    if not section:
        summary_field = "result_summary" if obj in RESULT_CLASSES else "summary"
        return {"names": [title], summary_field: get_first_sentence(obj)}
    if section == "Parameters":
        descriptions = get_parameter_descriptions(obj)
        return {"names": list(descriptions), "parameter_descriptions": list(descriptions.values())}
    member = get_documented_members(obj).get(section)
    if member is None:  # another section of the docstring, such as Examples
        return {}
    return {
        "names": [section, f"{title}.{section}"],
        "summary": get_first_sentence(member),
        "parameter_descriptions": list(get_parameter_descriptions(member).values()),
    }


def update_index(records: list[dict[str, Any]]) -> None:
    "Add the ranking fields to the reference's `records`, in place."
    for record in records:
        if not record["href"].startswith("reference/") or record["href"].startswith("reference/index"):
            continue
        if "#" not in record["href"]:
            # Quarto lists a record without an anchor before the other records of its page, regardless of rank.
            record["href"] += "#title-block-header"
        record.update(build_ranking_fields(record["title"], record["section"]))


def replace_once(script: str, pattern: str, replacement: str) -> str:
    "Return `script` with the match of `pattern` replaced. Exit unless there is exactly one match."
    script, match_count = re.subn(pattern, replacement, script)
    if match_count != 1:
        raise SystemExit(
            f"{SCRIPT_PATH} has {match_count} matches of {pattern}; update tools/search.py for this Quarto"
        )
    return script


def patch_script(script: str) -> str:
    "Return Quarto's search `script` with `FIELD_WEIGHTS`, and with hyphens replaced by spaces in fields and queries."
    keys = json.dumps([{"name": name, "weight": weight} for name, weight in FIELD_WEIGHTS.items()])
    script = replace_once(
        script, r"(const kFuseIndexOptions = \{)\s*keys: \[[^]]*\]", rf"\1 getFn: {FIELD_GETTER}, keys: {keys}"
    )
    return replace_once(script, r"index\.search\(query, ", 'index.search(query.replaceAll("-", " "), ')


def main() -> None:
    "Rewrite the search index and the search script of the built site."
    records = json.loads(INDEX_PATH.read_text("utf-8"))
    update_index(records)
    INDEX_PATH.write_text(json.dumps(records), "utf-8")
    SCRIPT_PATH.write_text(patch_script(SCRIPT_PATH.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
