"""The profiles that a new winner must beat, because `matmul` would otherwise use them."""

from collections.abc import Container

from gemmgen.codegen.profile import FAMILIES, Profile
from gemmgen.tuning.run import Run
from gemmgen.tuning.targets import Target


class Incumbents:
    """`failed` is the search's own collection, so the answers follow its failures."""

    def __init__(self, run: Run, target: Target, failed: Container[Profile]) -> None:
        self._run = run
        self._problem = problem = target.problem
        self._family = family = target.family.family
        self._failed = failed
        self._choices = {
            asked: [choice.profile for choice in run.untuned.choices(problem, asked)]
            for asked in (None, family)
        }
        # The first search to store a winner for a problem compares it with the other families.
        self._families = [family] if problem in run.tuned else list(FAMILIES)
        self.stored: dict[str, Profile] = {}  # In the file being written, by family.
        self.read_stored()

    def read_stored(self) -> None:
        writer, device = self._run.writer, self._run.device.identity
        rows = (writer.winner(device, self._problem, family) for family in self._families)
        self.stored = {row.profile.family: row.profile for row in rows if row}

    def before(self, family: str | None = None) -> Profile | None:
        """What `matmul(family=family)` ran before this run: its first choice that works."""
        return next((x for x in self._choices[family] if x not in self._failed), None)

    def in_order(self) -> list[Profile]:
        """Within a family, the earlier of two that are as fast stays."""
        return self._alive(self.before(), self.before(self._family), *self.stored.values())

    def essential(self) -> list[Profile]:
        """Storing a winner without a time for each of these could make `matmul` slower."""
        return self._alive(*self._choices[None][:1], *self.stored.values())

    def _alive(self, *profiles: Profile | None) -> list[Profile]:
        present = (x for x in dict.fromkeys(profiles) if x and x not in self._failed)
        return [x for x in present if x.family in self._families]
