"""Put the services' names on their processes. The daemon and `gpu` without one do it alike."""

from collections.abc import Collection

from gpuvalet.model.service import Standing
from gpuvalet.model.snapshot import Snapshot
from gpuvalet.policy.attribution import name_services
from gpuvalet.probe.service_roots import roots_of


def with_services(snapshot: Snapshot, standings: Collection[Standing], steward: str) -> Snapshot:
    services = [standing.service for standing in standings]
    roots = roots_of(services, snapshot, steward)
    for standing in standings:
        if not standing.service.is_unnamed:  # a worker stays the service's when its parent has gone
            roots[standing.name].update(standing.processes)
    return name_services(snapshot, services, roots, steward)
