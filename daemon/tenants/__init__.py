"""Who a client is, and what it may do: API keys, tenants and their limits, allowed origins and hosts, TLS files.

Start at `keyring.py`, which finds a request's tenant, and `tenant.py`, which holds its rights. `key_file.py` parses
--api-key-file, and `credentials.py` reloads that and the certificate. `access.py` and `proxies.py` judge where a
request comes from.
"""
