"""The loaded models and ranker."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from autov_cli.candidates import find_maker
from autov_cli.errors import FatalError
from autov_cli.pipeline.plan import ModelSetup, Plan
from autov_cli.ranker.card import HEAD, SEARCH
from autov_cli.ranker.escalation import Escalation
from autov_cli.ranker.runtime import Head, SearchHead
from autov_cli.reader.spelling import Reader
from autov_cli.vlm.backend import Backend, RankingBackend
from autov_cli.vlm.families import FAMILIES
from autov_cli.vlm.hardware import Hardware
from autov_cli.vlm.load import load_backend
from autov_cli.zoo.entries import shipped_folder
from autov_cli.zoo.models import Model


class LoadedModels:
    """Each part is loaded once, by `load` or by the first call that asks for it."""

    def __init__(self, setup: ModelSetup) -> None:
        self.setup, self.hardware = setup, Hardware.choose(setup.device)
        self._parts: dict[str, Any] = {}
        self._lock = threading.Lock()

    def load(self, plan: Plan, ranks: bool, answers: bool) -> None:
        """Load what `plan` needs, so that a broken model fails the job and not each row."""
        ranks = ranks and len(plan.pool) > 1
        if answers:
            self.answerer()
        if ranks or any(find_maker(name).attends for name in plan.pool):
            self.locator(plan)
        if ranks and plan.card:
            self.head()  # it redirects stdout while it loads, so no lane may be running
        search = plan if plan.is_search else plan.finder
        if search and search.card:
            self.search_head()
            self.reader()
        if search and (plan.is_search or plan.turns_pages):  # or else on a file's second page
            self.locator(search)

    @property
    def lanes(self) -> int:
        setup, hardware = self.setup, self.hardware
        return setup.concurrency if setup.endpoint and hardware.thread_safe else hardware.lanes

    @property
    def batch_size(self) -> int:
        if self.setup.endpoint:  # its requests go out side by side, one on each lane
            return 1
        parts = [*self._parts.values()]  # a lane may add one meanwhile
        fitting = [part.batch_size for part in parts if isinstance(part, Backend)]
        return self.setup.batch_size or min(fitting, default=1)

    def answerer(self) -> Backend[Any]:
        if self.setup.endpoint:
            from autov_cli.vlm.served import EndpointBackend  # its HTTP client slows the start

            return self._part("endpoint", lambda: EndpointBackend(self.setup.open_endpoint()))
        return self._part("model", lambda: self._open(self.setup.model))

    def ranking_backend(self, plan: Plan) -> Backend[Any]:
        if not plan.transferred:
            return self.answerer()
        return self._part("backbone", lambda: self._open(self.setup.ranker.backbone()))

    def locator(self, plan: Plan) -> RankingBackend:
        """The ranking backend, for work that needs its attention or its states."""
        if not isinstance(backend := self.ranking_backend(plan), RankingBackend):
            error = FatalError(
                f"autov knows where the image tokens lie only in {', '.join(FAMILIES)} models, so "
                f"{self.setup.model_name} can answer but cannot locate or label; "
                "give one of those as --model."
            )
            error.exit_code = 2
            raise error
        return backend

    def head(self) -> Head:
        return self._part(
            "head", partial(Head, self.setup.ranker.folder / HEAD, self.hardware.device)
        )

    def search_head(self) -> SearchHead:
        path = self.setup.ranker.folder / SEARCH
        return self._part("search", partial(SearchHead, path, self.hardware.device))

    def reader(self) -> Reader:
        return self._part("reader", partial(Reader, shipped_folder() / "reader"))

    def escalation(self) -> Escalation:
        return self._part("escalation", partial(Escalation.read, self.setup.ranker.folder))

    def _part[T](self, name: str, load: Callable[[], T]) -> T:
        with self._lock:
            if name not in self._parts:
                self._parts[name] = load()
        part: T = self._parts[name]
        return part

    def _open(self, model: Model) -> Backend[Any]:
        return load_backend(model.fetch(), self.hardware, self.setup.exact, model.tower_ranges)
