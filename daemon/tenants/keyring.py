"""Finds which tenant a request belongs to. No I/O."""

import hmac
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from weakref import WeakValueDictionary

from treadle.daemon.accounting.ledger import Ledger
from treadle.daemon.tenants.key_file import KeyDigest, KeyPolicy, ListedKey
from treadle.daemon.tenants.tenant import ADDRESS_PREFIX, Tenant

MAX_IDLE_ADDRESSES = 4096


class AddressTenants:
    """The tenants of clients with no key. Each is kept while a call holds it, or while it was recently seen.

    A tenant that was forgotten returns under the same name, and so still finds its cached pages.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._by_address = WeakValueDictionary[str, Tenant]()
        self.find = lru_cache(MAX_IDLE_ADDRESSES)(self._find_or_create)  # this cache keeps idle tenants alive

    def _find_or_create(self, address: str) -> Tenant:
        return self._by_address.setdefault(address, Tenant(ADDRESS_PREFIX + address, KeyPolicy(), self._ledger))


class Keyring:
    """Finds each request's tenant, by its key or else by its address.

    It finds keys by salted hashes. No client can compute such a hash, so a look-up's time reveals nothing of a key.
    """

    def __init__(
        self, keys: Iterable[str] = (), admin_keys: Iterable[str] = (), admits_anonymous: bool = False
    ) -> None:
        self.admits_anonymous = admits_anonymous  # fixed at the start, so that losing every key opens nothing
        self.ledger = Ledger()  # in which each of its tenants has an account
        # This tenant stands for a client that needs a key and has no valid one.
        self.unauthenticated = Tenant("", KeyPolicy(), self.ledger)
        self.is_stale = False  # the key file has changed, and cannot be used
        self._salt = secrets.token_bytes(32)
        # What owns the saved pages of a key with no name, by its hash. After a restart its number may be another's.
        self._cache_owners: dict[bytes, str] = {}
        # Policies by the hash of their key. Where a key is in several of these, the later one holds.
        self._client_policies = {self._enrol(key): KeyPolicy() for key in keys}
        self._file_policies: dict[bytes, KeyPolicy] = {}  # as the file was when it was last valid
        self._admin_policies = {self._enrol(key): KeyPolicy(is_admin=True) for key in admin_keys}
        self._key_numbers: dict[bytes, int] = {}  # never reused, or a new key would inherit an old one's cache
        self._tenants_by_name: dict[str, Tenant] = {}  # past ones too, so that a key which returns keeps its usage
        self._tenants_by_hash: dict[bytes, Tenant] = {}  # of the keys that are admitted now
        self._address_tenants = AddressTenants(self.ledger)
        self.load({})

    @property
    def has_keys(self) -> bool:
        """Whether the daemon was started with keys of any kind."""
        return not self.admits_anonymous or bool(self._admin_policies)

    @property
    def tenants(self) -> list[Tenant]:
        """The tenants of the present keys. Addresses are left out, since their number has no bound."""
        return list(dict.fromkeys(self._tenants_by_hash.values()))

    def identify(self, keys: Iterable[str], address: str) -> Tenant:
        """The tenant of a request that bears these keys and comes from this address, or `unauthenticated`."""
        for key in keys:
            if tenant := self.find(key):
                return tenant
        return self._address_tenants.find(address) if self.admits_anonymous else self.unauthenticated

    def find(self, key: str) -> Tenant | None:
        """A key's tenant, or None if the key is not admitted."""
        tenant = self._tenants_by_hash.get(self._hash(key))
        return None if tenant is None or tenant.policy.has_expired else tenant

    def expired_name(self, key: str) -> str:
        """The name of a key that has expired. Empty for any other key."""
        tenant = self._tenants_by_hash.get(self._hash(key))
        return tenant.name if tenant and tenant.policy.has_expired else ""

    def load(self, from_file: Mapping[ListedKey, KeyPolicy]) -> None:
        """Admits the keys of a valid key file, in place of those that it had before."""
        self._file_policies = {self._enrol(key): policy for key, policy in from_file.items()}
        self.is_stale = False
        self._admit(self._file_policies)

    def keep_only(self, still_listed: Mapping[ListedKey, KeyPolicy]) -> int:
        """Revokes the file's keys and admin rights that are not `still_listed`, and grants none. Returns keys kept."""
        kept = {}
        for key, listed_policy in still_listed.items():
            key_hash = self._hash(key)
            if policy := self._file_policies.get(key_hash):
                kept[key_hash] = replace(policy, is_admin=policy.is_admin and listed_policy.is_admin)
        # A tenant's keys share its rights, so it stays an admin only if all of them do.
        demoted_names = {policy.name for policy in kept.values() if policy.name and not policy.is_admin}
        for key_hash, policy in kept.items():
            if policy.name in demoted_names:
                kept[key_hash] = replace(policy, is_admin=False)
        self.is_stale = True
        self._admit(kept)
        return len(kept)

    def _admit(self, file_policies: dict[bytes, KeyPolicy]) -> None:
        """Admits exactly these keys and those of the settings. A tenant that is known keeps its counts."""
        self._tenants_by_hash = {}
        for key_hash, policy in (self._client_policies | file_policies | self._admin_policies).items():
            name = policy.name or self._numbered_name(key_hash)
            cache_owner = "" if policy.name else self._cache_owners[key_hash]
            tenant = self._tenants_by_name.setdefault(name, Tenant(name, policy, self.ledger, cache_owner))
            tenant.set_policy(policy)
            self._tenants_by_hash[key_hash] = tenant

    def _numbered_name(self, key_hash: bytes) -> str:
        """The tenant's name for a key that was given none."""
        number = self._key_numbers.setdefault(key_hash, len(self._key_numbers) + 1)
        return f"key#{number}"

    def _enrol(self, key: ListedKey) -> bytes:
        """Return the hash of a key that is to be admitted, and note its cache owner, which is the same at any start."""
        key_hash = self._hash(key)
        owner_digest = hmac.digest(b"cache owner", KeyDigest.of(key).hex.encode(errors="replace"), "sha256")
        self._cache_owners[key_hash] = f"key:{owner_digest.hex()}"
        return key_hash

    def _hash(self, key: ListedKey) -> bytes:
        return hmac.digest(self._salt, KeyDigest.of(key).hex.encode(errors="replace"), "sha256")
