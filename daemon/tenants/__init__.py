"""Who a client is, and what it may do: API keys, tenants and their limits, and allowed origins and hosts.

Start at `keyring.py`, which finds a request's tenant, and `tenant.py`, which holds its rights. `key_file.py` parses
--api-key-file, which `server/credentials.py` reloads when it changes. `access.py` and `proxies.py` judge where a
request comes from.
"""
