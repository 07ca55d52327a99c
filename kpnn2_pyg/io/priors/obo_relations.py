"""One name per relation of an ontology, whether a file writes ``part_of`` or ``BFO:0000050``."""

import re

# The Relation Ontology's IDs, which files use without defining them.
_STANDARD = {
    "bfo_0000050": "part_of",
    "bfo_0000051": "has_part",
    "ro_0002180": "has_component",
    "ro_0002211": "regulates",
    "ro_0002212": "negatively_regulates",
    "ro_0002213": "positively_regulates",
    "is_part_of": "part_of",
    "partof": "part_of",
    "haspart": "has_part",
}
_TYPEDEF = re.compile(r"\[Typedef\](.*?)(?=\n[ \t]*\[|\Z)", re.DOTALL)
_TAG = re.compile(r"^[ \t]*(id|name|xref):[ \t]*([^!{\n]*[^!{\s])", re.MULTILINE)


def _plain(relation: str) -> str:
    """Without a web address or the former prefix OBO_REL, and with underscores between words."""
    name = re.sub(r"\W+", "_", re.sub(r".*[/#]|^OBO_REL:", "", relation)).lower()
    return _STANDARD.get(name, name)


class RelationNames:
    """Maps the ID, the name or a cross-reference of a relation in this text to its name."""

    def __init__(self, text: str) -> None:
        self._names: dict[str, str] = {}
        for stanza in _TYPEDEF.findall(text):
            tags = [(tag, _plain(value)) for tag, value in _TAG.findall(stanza)]
            # A standard name, or else the ID if that is a word, or else the name.
            ranked = [value for _, value in tags if value in _STANDARD.values()]
            ranked += [value for tag, value in tags if tag == "id" and not value[-1].isdigit()]
            ranked += [value for tag, value in tags if tag == "name"]
            self._names.update({value: ranked[0] for _, value in tags if ranked})

    def __call__(self, relation: str) -> str:
        return self._names.get(name := _plain(relation), name)
