"""Shows a docstring's closing example as code, and a field's comment as its description."""

import re
import textwrap

import griffe


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring and (example := re.search(r"(?ms)^>>> .*", obj.docstring.value)):
            text = obj.docstring.value[: example.start()]
            obj.docstring.value = f"{text}Examples:\n{textwrap.indent(example[0], '    ')}"

    def on_attribute_instance(self, *, attr: griffe.Attribute, agent: griffe.Visitor, **_: object) -> None:
        _, mark, comment = agent.code.splitlines()[attr.lineno - 1].rpartition("  # ")
        if mark and not attr.docstring and not comment.startswith("type:"):
            attr.docstring = griffe.Docstring(comment, parent=attr)
