"""Refuses a repeated option that takes one value. click would keep the last and say nothing."""

from collections import Counter

import click


class StrictGroup(click.Group):
    """Checks the arguments of each of its commands."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            # This parse ignores other mistakes, so that the real parse reports them.
            lenient = click.Context(command, ctx, name, resilient_parsing=True)
            _, _, given = command.make_parser(lenient).parse_args(list(rest))
            for option, count in Counter(given).items():
                repeatable = (
                    not isinstance(option, click.Option) or option.multiple or option.is_flag
                )
                if count > 1 and not repeatable:
                    message = f"{option.opts[0]} takes one value, but was given {count} times"
                    raise click.UsageError(message, lenient)
        return name, command, rest
