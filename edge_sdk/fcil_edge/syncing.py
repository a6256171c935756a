"""What a connected device does to bring itself and its fleet up to date."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from fcil_edge import rounds, sharing
from fcil_edge.context import Context, log
from fcil_edge.conversation import Conversation
from fcil_proto import limits
from fcil_proto.errors import ExtractorError, RefusedError
from fcil_proto.head import Head
from fcil_proto.messages import (
    Ack,
    Chunk,
    ExtractorFile,
    Fetch,
    Plan,
    Poll,
    Pull,
    Ready,
    Status,
    Translate,
    Translation,
)
from fcil_proto.names import name_key

Goal: TypeAlias = Literal["extractor", "share", "sync"]


@dataclass(eq=False)
class Wish:
    """Something that one of the app's threads is waiting for."""

    goal: Goal
    done: Future[None] = field(default_factory=Future)
    task: int | None = None
    """Once its images are shared: the last task that the head must cover."""
    refusal: RefusedError | None = None

    def finish(self, error: BaseException | None = None) -> None:
        if self.done.done():
            return
        if error := error or self.refusal:
            self.done.set_exception(error)
        else:
            self.done.set_result(None)


class Syncing:
    def __init__(self, context: Context, talk: Conversation) -> None:
        self._context, self._state, self._talk = context, context.state, talk
        self._equipped_for: Plan | None = None
        self._ready_for = self._dropped_before = self._pulled = -1
        self._refused: set[int] = set()

    async def step(self, wishes: list[Wish]) -> float | None:
        """Do all that can be done now. Returns the seconds until more is due, if any is."""
        plan = self._talk.plan
        if plan != self._equipped_for:
            await self._equip(plan)
            self._equipped_for, self._pulled = plan, -1
        if plan.extractor is None:
            await self._talk.ask(Poll(), Status)
            for wish in wishes if self._talk.plan == plan else ():
                if wish.goal != "extractor":
                    wish.finish()
            return None
        for wish in wishes:
            if wish.goal == "extractor":
                wish.finish()
        fresh = [wish for wish in wishes if wish.goal != "extractor" and wish.task is None]
        if fresh or self._context.unsealed:
            refusal = await self._share(plan)
            for wish in fresh:
                wish.task, wish.refusal = self._state.last_task(), refusal
        else:
            await self._send()
        await self._offer(plan)
        if any(wish.goal == "sync" for wish in fresh):
            await self._talk.ask(Poll(), Status)
        for wish in fresh:
            if wish.goal == "share":
                wish.finish()
        if self._talk.plan != plan:
            return 0
        return await self._follow(plan, [wish for wish in wishes if wish.goal == "sync"])

    async def _equip(self, plan: Plan) -> None:
        """Have every extractor that the plan names, each checked against its probe."""
        shelf = self._context.shelf
        if plan.extractor is None:
            return
        files = [file for file in (plan.extractor, plan.upgrade) if file]
        if shelf.provisioned and shelf.provisioned.isdisjoint([*plan.spaces, files[-1].space]):
            raise ExtractorError(
                "This device was given an extractor that is not its fleet's, so it shares nothing. "
                "Give it the fleet's file, or none, and learn its images again."
            )
        # After a move the earlier extractor is asked for too, but only of devices that have it.
        for file in (file for file in files if file.space not in plan.spaces[1:]):
            if not shelf.has(file.space):
                await self._download(file)
            shelf.check(file)
        if self._context.knowledge.head is None:
            self._state.remember(space=plan.extractor.space)
            self._context.knowledge.reload()
        shelf.keep_only({file.space for file in files} | {self._state.memory.space or ""})

    async def _download(self, file: ExtractorFile) -> None:
        shelf = self._context.shelf
        log.info("Fetching the extractor: %.1f MB.", file.length / 1e6)
        while (offset := shelf.downloaded(file)) < file.length:
            chunk = await self._talk.ask(Fetch(file.sha256, offset), Chunk, limits.CHUNK_BYTES)
            shelf.append(file, chunk.data)
        if not shelf.complete(file):
            raise RefusedError("retry", "The downloaded extractor failed its hash.")

    async def _share(self, plan: Plan) -> RefusedError | None:
        context = self._context
        context.unsealed = False
        try:
            context.seal(plan)
            for space in sharing.stranded(
                self._state, plan, context.floor, context.knowledge.lacks
            ):
                translation = await self._talk.ask_within_budget(Translate(space), Translation)
                with context.knowledge.lock:
                    sharing.carry(self._state, space, translation, plan)
                    context.seal(plan)
                    context.knowledge.reload()
        except BaseException:
            context.unsealed = True
            raise
        self._refused.clear()
        return await self._send()

    async def _send(self) -> RefusedError | None:
        """Send what is not acknowledged. A refused contribution does not hold up the others."""
        refusal = None
        for seq in self._state.outstanding():
            if seq in self._refused:
                continue
            message = self._state.contribution(seq)
            try:
                ack = await self._talk.ask(message, Ack)
            except RefusedError as error:
                if error.code == "retry":
                    raise
                log.warning("A contribution was refused, and is kept: %s", error)
                self._refused.add(seq)
                refusal = error
                continue
            keys = [name_key(groups.name) for groups in message.classes]
            self._state.acknowledge(seq, message, ack, keys)
            self._context.meter.begin_task(ack.task)
            self._ready_for = self._dropped_before = -1
        return refusal

    async def _offer(self, plan: Plan) -> None:
        """Say that all is sent, if that is news."""
        task = self._state.last_task()
        if task < self._talk.notice.tasks or task == self._ready_for:
            return
        least = rounds.least_images(plan.method, self._context.floor)
        willing = self._context.rounds and self._state.count_shared() >= least
        await self._talk.ask(Ready(task, willing), Status)
        self._ready_for = task

    async def _follow(self, plan: Plan, waiting: list[Wish]) -> float | None:
        """Take the newest head, at the device's own pace unless the app is waiting."""
        context, notice = self._context, self._talk.notice
        if notice.tasks != self._dropped_before:
            self._state.drop_features(notice.tasks)
            self._dropped_before = notice.tasks
        served = [wish for wish in waiting if wish.task is not None and wish.task < notice.tasks]
        head = context.knowledge.head
        if notice.tag and (head is None or head.model.notice != notice):
            if notice.tag == self._pulled:
                return None
            due = context.last_pull + context.pace - time.monotonic()
            if due > 0 and not served and head and head.space == plan.spaces[0]:
                return due
            if not await self._pull(plan):
                return None
        for wish in served:
            wish.finish()
        return None

    async def _pull(self, plan: Plan) -> bool:
        context = self._context
        head = await self._talk.ask_within_budget(Pull(), Head)
        self._pulled = head.model.notice.tag
        if head.space != plan.spaces[0]:  # The fleet is between extractors. Another will follow.
            return False
        has_moved = head.space != self._state.memory.space
        context.knowledge.set_head(head)
        context.last_pull = time.monotonic()
        if has_moved:
            await self._share(plan)
            await self._offer(plan)
        if context.on_head:
            try:
                context.on_head(list(head.names))
            except Exception:
                log.exception("The app's on_head failed.")
        return True
