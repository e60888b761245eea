"""The cache: it keeps the results of compiles and links, so that the same build never has to run twice.

A *store* maps keys to bytes, in memory, on disk or on a server. A build hashes its plan into a *key*, and looks for an
*entry* under that key in each of its stores. The key cannot cover the headers that a compile reads, because they are
known only afterwards. So such a compile also stores a *manifest* of its headers (see `cudalink.cpp.manifest`), and its
result is served only while the manifest matches the disk. docs/cache.md describes all this for users.

The files, in reading order:

- lookup.py: finds and stores the result of one plan. The pipeline enters here.
- key.py: what goes into a key, and how paths are kept out of keys and manifests.
- entry.py: the bytes that are stored under a key.
- misses.py: explains a miss, and saves the result that was then built.
- base.py: the interface of a store, and the guard that keeps a store's faults from failing a build.
- memory.py: the store that lives in one process.
- disk.py and disk_index.py: the store that is a directory, and the index that its size cap needs.
- redis.py and redis_client.py: the store that is a Redis server, and the calls to redis-py.
- older_releases.py: all that is needed only to read what earlier releases of cudalink stored.
"""
