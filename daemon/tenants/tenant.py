"""A tenant: its name, its rights, and its account in the ledger.

A tenant is the unit of privacy and fairness: it has its own prefix cache, line in the queue and limits. A key is a
tenant. Where no key is needed, each client address is one.
"""

from treadle.daemon.accounting.ledger import Ledger
from treadle.daemon.tenants.key_file import KeyPolicy

ADDRESS_PREFIX = "ip:"  # begins the name of a tenant that has no key; no key's name has a colon


class Tenant:
    """Who a call is from. What it holds and has used is in `account`, which keeps to the limits of `policy`."""

    def __init__(self, name: str, policy: KeyPolicy, ledger: Ledger, cache_owner: str = "") -> None:
        self.name = name
        self.cache_owner = cache_owner  # as in `EngineRequest`
        self.account = ledger.account_of(name)
        self.set_policy(policy)

    @property
    def is_address(self) -> bool:
        """Whether it stands for a client with no key."""
        return self.name.startswith(ADDRESS_PREFIX)

    def set_policy(self, policy: KeyPolicy) -> None:
        self.policy = policy
        self.account.set_limits(policy.max_concurrent, policy.tokens_per_minute)
