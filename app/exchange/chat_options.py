"""What a chat asks for besides its messages: tools, reasoning and the template's own variables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from mlx_run.app.exchange.messages import Tool, checked_tools
from mlx_run.errors import InputError

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_OUR_VARIABLES = {"messages", "tools", "add_generation_prompt"}


@dataclass(frozen=True)
class ChatOptions:
    """Checked when it is made. None asks for the default."""

    tools: Sequence[Tool] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    """Either "auto", "none", "required" or {"type": "function", "function": {"name": ...}}."""
    parallel_tool_calls: bool | None = None
    think: bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    """After so many tokens of reasoning, it is closed for the model."""
    template_arguments: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        tools = self.callable_tools
        if self.must_call and not tools:
            raise InputError("tool_choice requires a tool that tools does not hold. Add it there.")
        if self.reasoning_effort not in (None, *EFFORTS):
            raise InputError(
                f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {self.reasoning_effort!r:.40}."
            )
        if (budget := self.reasoning_budget) is not None and (type(budget) is not int or budget < 0):
            raise InputError(f"reasoning_budget must be a whole number, 0 or more, not {budget!r:.40}.")
        if not isinstance(self.template_arguments, Mapping | None):
            raise InputError("template_arguments must map the names of a template's variables to values.")
        if taken := _OUR_VARIABLES.intersection(self.template_arguments or ()):
            raise InputError(f"template_arguments cannot set {min(taken)}, which comes from the request. Leave it out.")

    @classmethod
    def split(cls, keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those of `keywords` that are a chat's, and the others."""
        others = dict(keywords)
        return {field.name: others.pop(field.name, None) for field in fields(cls)}, others

    @cached_property
    def offered_tools(self) -> list[dict[str, Any]]:
        """Those that the prompt shows."""
        tools = checked_tools(self.tools)
        return [] if self.tool_choice == "none" else tools

    @cached_property
    def callable_tools(self) -> dict[str, dict[str, Any]]:
        """The functions that the reply may call, by name."""
        functions = {tool["function"]["name"]: tool["function"] for tool in self.offered_tools}
        match self.tool_choice:
            case {"function": {"name": str(name)}}:
                return {name: functions[name]} if name in functions else {}
        return functions

    @property
    def must_call(self) -> bool:
        match self.tool_choice:
            case None | "auto" | "none":
                return False
            case "required" | {"function": {"name": str()}}:
                return True
        raise InputError('tool_choice must be "auto", "none", "required" or {"function": {"name": ...}}.')

    @property
    def thinks(self) -> bool | None:
        """Whether to reason, whichever way it was said. None leaves it to the template."""
        for said in ((self.template_arguments or {}).get("enable_thinking"), self.think):
            if said is not None:
                return bool(said)
        return None if self.reasoning_effort is None else self.reasoning_effort != "none"
