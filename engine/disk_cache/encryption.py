"""Names and encrypts the cache's files, so that the folder reveals no prompt and a damaged file is noticed.

    the secret, and the engine's `BlockRecipe` and weights   ->  the engine key
    the engine key, and a block's chained hash               ->  the file's name, and separately its AES-GCM key

Each arrow is HMAC-SHA256. The secret is random, and is kept outside the cache's folder. Even with the secret, a file
can be decrypted only by someone who knows all the tokens up to the block's end, and the request's API key and salt.
"""

import contextlib
import hmac
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import msgpack

from chairlift.engine.disk_cache.folder import BoundedFolder, page_buffer

SECRET_BYTES = 32
NAME_BYTES = 16
NONCE_BYTES = 12
TAG_BYTES = 16


def derive(key: bytes, *parts: object) -> bytes:
    return hmac.digest(key, msgpack.encode(parts), "sha256")


class FileKey(NamedTuple):
    """All that is needed to find and to decrypt one file."""

    seed: bytes

    @classmethod
    def of_block(cls, engine_key: bytes, rank: int, group: int, prefix_hash: bytes) -> "FileKey":
        """`group` is the KV cache group. Under tensor parallelism, each rank stores its own shard of the block."""
        return cls(derive(engine_key, rank, group, prefix_hash))

    @property
    def name(self) -> str:
        return derive(self.seed, "name")[:NAME_BYTES].hex()

    @property
    def cipher(self) -> AESGCM:
        return AESGCM(derive(self.seed, "cipher"))


class EncryptedFiles:
    """Reads and writes contents of one size. It reuses one buffer, so only one thread may use an instance.

    A file holds a random nonce, the ciphertext and the authentication tag. Padding fills its last page, and is
    authenticated too.
    """

    def __init__(self, folder: BoundedFolder, content_bytes: int) -> None:
        self._folder = folder
        tag_end = NONCE_BYTES + content_bytes + TAG_BYTES
        self._file = page_buffer(tag_end)
        self._nonce = self._file[:NONCE_BYTES]
        self._encrypted = self._file[NONCE_BYTES:tag_end]  # The ciphertext and the tag.
        self._padding = self._file[tag_end:]

    def write(self, key: FileKey, content: bytes | memoryview, used_ns: int) -> bool:
        """`used_ns` is the file's time of last use, for eviction. Returns False if the folder has no room."""
        self._nonce[:] = os.urandom(NONCE_BYTES)
        key.cipher.encrypt_into(self._nonce, content, self._padding, self._encrypted)
        return self._folder.write(key.name, self._file, used_ns)

    def read_into(self, key: FileKey, content: memoryview) -> bool:
        """Returns False if the file is missing or damaged, and then `content` is garbage. Deletes a damaged file."""
        try:
            if self._folder.read_into(key.name, self._file):
                key.cipher.decrypt_into(self._nonce, self._encrypted, self._padding, content)
                return True
        except (OSError, InvalidTag):
            pass
        self._folder.delete(key.name)
        return False


def read_or_create_secret(path: Path) -> bytes:
    """Servers that start together agree on one secret, because the file appears whole and only once."""
    if path.exists() and not path.stat().st_size:  # A power cut can leave a new file empty.
        path.unlink(missing_ok=True)
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as temporary:  # Only its owner can read it.
            temporary.write(os.urandom(SECRET_BYTES))
            with contextlib.suppress(FileExistsError):
                os.link(temporary.name, path)
    secret = path.read_bytes()
    if len(secret) < SECRET_BYTES:
        raise OSError(f"the secret in {path} is shorter than {SECRET_BYTES} bytes")
    return secret
