"""The hooks through which an algorithm sees rollouts."""

from skerry.episodes import Episode, Group


class Algorithm:
    """Belongs to one env. Override the hooks that you need."""

    async def setup(self) -> None:
        """Connect to whatever the algorithm depends on."""

    async def aclose(self) -> None:
        """Release what `setup` opened, also after a `setup` that failed half-way."""

    async def episode_finished(self, episode: Episode) -> None:
        """Called before the episode is scored."""

    async def group_finished(self, group: Group) -> None:
        """Called once all of the group's episodes are scored."""
