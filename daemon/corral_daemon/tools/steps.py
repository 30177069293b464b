"""A session's steps: the current plan, and those that the client has opened."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.tools.context import Context
from corral_daemon.tools.formats.format import Format
from corral_daemon.tools.formats.menu import Menu
from corral_daemon.tools.formats.plain import Found
from corral_daemon.tools.plan import Front, Step, ToolSource, plan


class Steps:
    context: Context  # Set by the first `configure`.

    def __init__(
        self,
        sources: list[ToolSource],
        in_use: Callable[[], Iterable[int]],
        front: Front | None = None,
    ) -> None:
        """`in_use` gives the steps that have a call in flight."""
        self._sources = sources
        self._in_use = in_use
        self._front = front
        self._open: OrderedDict[int, Menu] = OrderedDict()
        self._menus: dict[Format, Menu] = {}  # Of the current plan.
        self._found = Found()
        self._last_id = 0

    def configure(self, context: Context) -> None:
        """If this fails, nothing has changed."""
        self.current, self.context = plan(context, self._sources, self._front), context
        self._menus.clear()

    def invalidate(self) -> None:
        """A source's tools have changed. Steps that are open keep theirs."""
        vars(self).pop("current", None)
        self._menus.clear()

    @cached_property
    def current(self) -> Step:
        return plan(self.context, self._sources, self._front)

    def open(self, format: Format) -> tuple[int, Menu]:
        menu = self._menus.get(format)
        if menu is None or menu.outdated:
            menu = self._menus[format] = Menu(self.current, format, self._found)
        return self._keep(menu)

    def open_own(
        self,
        format: Format,
        context: Context,
        replaced: Mapping[ToolSource, ToolSource],
        added: list[ToolSource],
    ) -> tuple[int, Menu]:
        """A step with a plan of its own, from other sources than the session's."""
        sources = [*(replaced.get(source, source) for source in self._sources), *added]
        return self._keep(Menu(plan(context, sources, self._front), format, self._found))

    def _keep(self, menu: Menu) -> tuple[int, Menu]:
        self._last_id += 1
        self._open[self._last_id] = menu
        if len(self._open) > limits.OPEN_STEPS:
            in_use = set(self._in_use())
            for id in list(self._open)[: -limits.OPEN_STEPS]:
                if id not in in_use:
                    del self._open[id]
        return self._last_id, menu

    def get(self, id: int) -> Menu:
        if id not in self._open:
            raise Refusal("unknown_step", f"step {id} is closed, or was never opened")
        return self._open[id]

    def close(self, id: int) -> None:
        self.get(id)
        del self._open[id]
