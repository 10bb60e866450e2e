"""Which machines are meant."""

from __future__ import annotations

from collections.abc import Sequence

from gpuvalet.model.errors import BadInput
from gpuvalet.model.host_name import checked_hosts
from gpuvalet.settings.home import Home


def hosts_of(home: Home, named: Sequence[str] | None, everyone: bool) -> list[str]:
    """Those of the configuration if `everyone`, then the named ones, each once. Empty when none was asked for."""
    return list(checked_hosts([*(_configured(home) if everyone else ()), *(named or ())]))


def _configured(home: Home) -> tuple[str, ...]:
    from gpuvalet.settings.config_file import load_config

    paths = home.login_configs
    for path in paths:
        if hosts := load_config(path).hosts:
            return hosts
    raise BadInput(
        "--all-hosts: the configuration names no hosts.", f'Put hosts = ["NAME", ...] at the top of {paths[0]}.'
    )
