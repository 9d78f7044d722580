"""A block server's TLS certificate. It needs no authority, since its hash is in the lease."""

import os
import ssl
from datetime import UTC, datetime
from functools import lru_cache

from blake3 import blake3
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from aenv.p2p.frames.frame_wire import PROTOCOL

MAX_CACHED_CONTEXTS = 256
# The certificate is valid for as long as its lease, so that no host's clock matters.
_VALIDITY = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
_NAME = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "aenv block server")])


def peer_id_of(certificate: bytes) -> str:
    return blake3(certificate).hexdigest()


class Identity:
    """A certificate and its TLS contexts. The same key always gives the same certificate."""

    def __init__(self, key: bytes) -> None:
        signer = Ed25519PrivateKey.from_private_bytes(key)
        signed = (
            x509.CertificateBuilder()
            .subject_name(_NAME)
            .issuer_name(_NAME)
            .public_key(signer.public_key())
            .serial_number(1)
            .not_valid_before(_VALIDITY[0])
            .not_valid_after(_VALIDITY[1])
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .sign(signer, None)
        )
        self.certificate = signed.public_bytes(Encoding.DER)
        self.peer_id = peer_id_of(self.certificate)
        secret = signer.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        self._chain = signed.public_bytes(Encoding.PEM) + secret
        # Accepts any certificate whose key the server holds. The client must check its peer id.
        self.client_context = self._context(ssl.PROTOCOL_TLS_CLIENT, ssl.CERT_NONE)
        self.server_context = lru_cache(MAX_CACHED_CONTEXTS)(self._make_server_context)

    def _make_server_context(self, caller: bytes) -> ssl.SSLContext:
        """Make a server context that accepts only the holder of this certificate's key."""
        context = self._context(ssl.PROTOCOL_TLS_SERVER, ssl.CERT_REQUIRED)
        context.load_verify_locations(cadata=caller)
        context.num_tickets = 0
        return context

    def _context(self, side: int, verify: ssl.VerifyMode) -> ssl.SSLContext:
        context = ssl.SSLContext(side)
        context.check_hostname = False
        context.verify_mode = verify
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.set_alpn_protocols([PROTOCOL])
        # The ssl module reads only files, and the key should touch no disk.
        with open(os.memfd_create("identity"), "wb", buffering=0) as file:
            file.write(self._chain)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context
