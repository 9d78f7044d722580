"""The Connect protocol's frames, and the JSON messages of envd in them."""

from contextlib import suppress

from aenv.api.envd import messages
from aenv.api.envd.envelopes import EnvelopeDecoder, encode_envelope
from aenv.api.envd.text import to_json
from aenv.errors import InvalidRequest, TooLarge, Unsupported
from fuzz.inputs import choose, in_pieces

KINDS: list[type[messages.Message]] = [
    messages.Start,
    messages.SendInput,
    messages.StreamInput,
    messages.SendSignal,
    messages.Update,
    messages.Move,
    messages.ListDir,
    messages.WatchDir,
    messages.AtWatcher,
    messages.Label,
]


def _unwrap(pieces: list[bytes]) -> tuple[list[bytes], bool]:
    """The messages, and whether the stream was sound to its end."""
    unwrapper, found = EnvelopeDecoder(), []
    with suppress(InvalidRequest, TooLarge, Unsupported):
        for piece in pieces:
            unwrapper.feed(piece)
            while (message := unwrapper.next_message()) is not None:
                found.append(bytes(message))
        unwrapper.check_complete()
        return found, True
    return found, False


def check(data: bytes) -> None:
    kind, body = choose(KINDS, data)
    found, is_sound = _unwrap([body])
    assert (found, is_sound) == _unwrap(in_pieces(body, 3))
    assert is_sound == (b"".join(map(encode_envelope, found)) == body)
    for encoded in found or [body]:  # A unary call has no frames.
        try:
            message = messages.parse(kind, encoded)
        except InvalidRequest as error:
            to_json(str(error))
        else:
            if isinstance(message, messages.Label):  # A guest may have written it.
                to_json(message.model_dump(exclude_none=True))
