"""What the store in `store/` holds, spelled out. Add to this, and never change what is here."""

import hashlib

BLOCK = 4096

BASE, PAUSED = "snapshot0000000base0", "snapshot00000paused0"
CONDEMNED, BURIED = "snapshot00condemned0", "snapshot00000buried0"
SANDBOX, RUNNING, LOST = "paused00000000node01", "running0000000node01", "lost0000000000node02"
TEMPLATE = "e41d308a6a2ab14ecb19"  # Follows from its name.
BUILD = "3f2c1a9e-5b7d-4c68-9a10-0123456789ab"
CACHED = "c" * 64
TEAM, OF_A_TEAM = "team0000000000000red", "ofateam0000000node02"
SECRETS_KEY, SECRET_VALUE = "not a real key, but long enough for one", "not a real secret"
VOLUME, WRITER = "646646eab2bfd7623fsw", "writer00000000node01"  # The first begins with a hash.
VERSION_1, VERSION_2, DROPPED = (
    "version0000000000001",
    "version0000000000002",
    "version00000dropped0",
)
WITH_VIEWS, PENDING = "snapshot000000views0", "version00000pending0"

DISK_1 = "0688b7d01529d1d53131da9152b7ebf4d5cafdb83c6337a03a3d92e5052119af"
DISK_2 = "1490ef55a3cb09bc543833a095864607677d35181569a6faec5970caf888345c"
DISK_3 = "93b238107058d5cb63fba33730661ed37a11dde9dc729ac62ff1cf2d749de00b"
RAM_1 = "ebd3e0035f1d2f80b267f7c0f12013c2d9530cbf26fd4541cf3d794d894e1913"
RAM_2 = "e7da1eb4d8d19887783349d84e9a10a2d44f8beeac5342b1a688a4f75020dae0"
DRIVE = "9f9982987b8cbfd19eafa3d18a72e126afac1c92c64d7b72ba1247cab0d30256"
VOLUME_1 = "d9535985a28d621a1fbfc40548857b5e8a2042c7dc239ffa79b56b4ee35347a6"
VOLUME_2 = "f3e7f1247096e3de26a06f2edfae0316295ddb93bdfcb4ce1fab4ab5ccae44c6"
VIEW = "7550b7accb165a3fa1840646a7adb561c1a452c6230c8ec12273fbb56d8681b6"

# One character for each block: "." is not in the layer, "0" is zeros, and a letter is its `block`.
LAYERS = {
    DISK_1: "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMN....OP",  # Two frames.
    DISK_2: "..QR00.........................STU........V",
    DISK_3: "...0W..........................................X",
    RAM_1: "r0.am",
    RAM_2: ".R.0",
    DRIVE: "d",
    VOLUME_1: "vol",
    VOLUME_2: ".O.u",
    VIEW: "V",
}
DISK_AS_READ = "abQ0W0ghijklmnopqrstuvwxyzABCDESTUIJKLMN00V0OP0X00"
RAM_AS_READ = "rR00m000"

VMM_STATE = b"the state of the devices"
BLOB = b"a blob of an image"
BLOB_DIGEST = "sha256:" + hashlib.sha256(BLOB).hexdigest()
UPLOADS = {
    f"uploads/{BLOB_DIGEST.replace(':', '-')}": BLOB,
    f"uploads/{'f' * 64}.81018": bytes(1024),  # An empty tar archive, for a build.
}


def block(letter: str) -> bytes:
    """The noise keeps a frame from compressing to nothing."""
    if letter == "0":
        return bytes(BLOCK)
    return hashlib.sha256(letter.encode()).digest().ljust(BLOCK, letter.encode())


def _stack(blocks: int, *layers: str) -> dict[str, object]:
    return {"size": blocks * BLOCK, "layers": layers}


_GUEST = {"cpus": 2, "memory": 8 * BLOCK, "user": "dev", "workdir": "/app", "env": {"LANG": "é"}}
_BASE = {
    "id": BASE,
    "created_at": 1750000000.25,
    "parent": None,
    "sandbox_id": None,
    "guest": _GUEST,
    "disk": _stack(50, DISK_1),
    "drives": (),
    "memory": None,
    "fate": "live",
    "revivals": 0,
}
_MEMORY = {
    "platform": {
        "vmm": "firecracker",
        "vmm_version": "1.16.1",
        "cpu": "a model",
        "kernel": "6.12.0",
        "agent_protocol": 1,
    },
    "ram": _stack(8, RAM_1, RAM_2),
    "tools": _stack(1, DRIVE),
    "vmm_state": b"(\xb5/\xfd \x18\xc1\x00\x00the state of the devices",
    "working_set": ((4, 5), (0, 2)),
}
_MOUNT = {"id": "data", "path": "/mnt/data", "read_only": True, "sub_path": "set"}
_BUILD = {
    "id": BUILD,
    "snapshot_id": BASE,
    "created_at": 1750000001.0,
    "parent": CONDEMNED,
    "sandbox_id": LOST,
    "recipe": "a hash",
    "startup": {"command": "serve", "ready": "check", "user": "dev", "workdir": "/srv"},
    "cpus": 2,
    "memory": 8 * BLOCK,
    "disk_size": 50 * BLOCK,
}
_SANDBOX = {
    "id": SANDBOX,
    "state": "paused",
    "owner": "node01",
    "incarnation": "0123456789abcdef",
    "epoch": 3,
    "settings": {
        "template_id": TEMPLATE,
        "alias": "team/python",
        "metadata": {"run": "7"},
        "env": {"MODE": "test"},
        "network": {
            "allow_internet": True,
            "allow_out": ("192.0.2.0/24",),
            "deny_out": ("0.0.0.0/0",),
            "public": False,
            "mask_host": "localhost:${PORT}",
        },
        "on_timeout": "pause_disk",
        "auto_resume": True,
        "timeout": 60,
        "paused_retention": 86400,
    },
    "cpus": 2,
    "memory": 8 * BLOCK,
    "disk_size": 50 * BLOCK,
    "snapshot_id": PAUSED,
    "has_memory": True,
    "parent_sandbox_id": LOST,
    "parent_snapshot_id": BASE,
    "started_at": 1750000002.0,
    "end_at": 1750000062.5,
    "end_reason": None,
    "end_detail": None,
}
_VOLUME_MOUNTS = (
    {
        "volume_id": VOLUME,
        "name": "results",
        "path": "/results",
        "mode": "rw",
        "version": 1,
        "snapshot_id": VERSION_1,
    },
    {
        "volume_id": "e0b5f6926ec5scnrybni",
        "name": "gone",
        "path": "/gone",
        "mode": "ro",
        "version": 7,
        "snapshot_id": DROPPED,
    },
)


def _version(snapshot_id: str, disk: object, volume_id: str = VOLUME) -> dict[str, object]:
    return {**_BASE, "id": snapshot_id, "disk": disk, "volume_id": volume_id}


RECORDS = {
    f"snapshots/{BASE}": _BASE,
    f"snapshots/{PAUSED}": {
        **_BASE,
        "id": PAUSED,
        "parent": BASE,
        "sandbox_id": SANDBOX,
        "disk": _stack(50, DISK_1, DISK_2, DISK_3),
        "drives": ({"mount": _MOUNT, "stack": _stack(2, DRIVE)},),
        "memory": _MEMORY,
    },
    f"snapshots/{CONDEMNED}": {**_BASE, "id": CONDEMNED, "fate": "condemned", "revivals": 1},
    f"snapshots/{BURIED}": {**_BASE, "id": BURIED, "fate": "deleted", "disk": _stack(1, "0" * 64)},
    f"templates/{TEMPLATE}": {
        "id": TEMPLATE,
        "name": "team/python",
        "created_at": 1750000001.0,
        "tags": {"default": _BUILD, "v2": {**_BUILD, "snapshot_id": PAUSED, "startup": None}},
    },
    f"sandboxes/{SANDBOX}": _SANDBOX,
    f"sandboxes/{LOST}": {
        **_SANDBOX,
        "id": LOST,
        "state": "ended",
        "snapshot_id": BASE,
        "has_memory": False,
        "end_reason": "node_lost",
        "end_detail": "its node fell silent",
    },
    f"cached/{CACHED}": {"snapshot_id": BASE, "used_at": 1750000003.0},
    f"images/{CACHED}": {
        "digest": f"sha256:{CACHED}",
        "manifest": b'{"layers": []}',
        "configuration": b'{"os": "linux"}',
        "resolved_at": 1750000004.0,
    },
    f"builds/{TEMPLATE}/{BUILD}": {
        "id": BUILD,
        "template_id": TEMPLATE,
        "name": "team/python",
        "tags": ("default",),
        "status": "error",
        "created_at": 1750000000.0,
        "updated_at": 1750000001.0,
        "cpus": 2,
        "memory": 8 * BLOCK,
        "disk_size": 50 * BLOCK,
        "free_space": BLOCK,
        "node_id": "node01",
        "incarnation": "0123456789abcdef",
        "failure": "exit status 1",
        "failed_step": "2",
    },
    f"build-logs/{BUILD}.0": {
        "lines": ({"time": 1750000000.5, "level": "warn", "message": "a line", "step": "2"},)
    },
    "leases/node01": {
        "node_id": "node01",
        "incarnation": "0123456789abcdef",
        "beat": 12,
        "released": True,
        "contact": {
            "peer_id": "a" * 64,
            "address": "192.0.2.1:7000",
            "protocols": ("aenv/1",),
            "frames_peer_id": "b" * 64,
            "frames_address": "192.0.2.1:7001",
        },
    },
    "holdings/node01-0123456789abcdef": {
        "pins": (BASE,),
        "running": ({**_SANDBOX, "id": RUNNING, "state": "running", "snapshot_id": BASE},),
        "layers": (DISK_1[:12],),
        "sequence": 9,
    },
    "collection/turn": {"token": "turn0000000000000001"},
    "secrets/cluster": {"api_key": "not a real key", "token_seed": bytes(range(32))},
    "authorities/aenv.localhost": {"certificate": b"not a certificate", "key": b"not a key"},
    # From here on, in version 2 where that is needed.
    f"sandboxes/{OF_A_TEAM}": {
        **_SANDBOX,
        "id": OF_A_TEAM,
        "state": "ended",
        "end_reason": "killed",
        "settings": {
            "template_id": TEMPLATE,
            "team": TEAM,
            "network": {
                "allow_out": ("*.example.com",),
                "rules": {"api.example.com": ({"Authorization": "${e2b.secrets.key}"},)},
                "dns_servers": ("192.0.2.53",),
                "proxy": {
                    "address": "192.0.2.2:1080",
                    "username": "me",
                    "password": b"encrypted",
                    "tls": True,
                    "server_name": "proxy.example.com",
                    "authorities": "not a certificate",
                },
                "https_ports": (8443,),
                "expose_localhost": False,
            },
        },
    },
    "secrets/with-teams": {
        "api_key": "not a real key",
        "token_seed": bytes(range(32)),
        "teams": {
            TEAM: {
                "id": TEAM,
                "name": "red",
                "created_at": 1790000000.0,
                "quota": {"sandboxes": 1, "cpus": 2, "memory": 3, "builds": None},
                "is_being_deleted": False,
            }
        },
        "keys": {
            hashlib.sha256(b"not a team's real key").hexdigest(): {
                "id": "k" * 20,
                "team": TEAM,
                "name": "trainer",
                "read_only": True,
                "created_at": 1790000001.0,
                "expires_at": None,
            }
        },
    },
    f"team-secrets/{TEAM}/sec_3dec3dc88cd6d05fb180": {
        "id": "sec_3dec3dc88cd6d05fb180",
        "name": "key",
        "version": 2,
        "value": bytes.fromhex(
            "b4754c0014b34998eb4096e2b2e42bb852e09a5dcc701c0afce34c2adfe66a9c756f"
        ),
        "metadata": {"for": "tests"},
        "created_at": 1790000002.0,
        "updated_at": 1790000003.0,
        "token": None,
        "created_by": None,
    },
    "key-checks/secrets": {"fingerprint": bytes.fromhex("8a1e84f1b88d65d64971b38cec7119e9")},
    f"audit/{TEAM}/1790000002000000-writer00000000000001": {
        "entries": (
            {
                "id": "entry001",
                "time": 1790000002.0,
                "team_name": "red",
                "key_id": "k" * 20,
                "action": "POST /secrets",
                "objects": ("name:key",),
                "status": 201,
                "request_id": "request",
            },
        )
    },
    f"histories/{OF_A_TEAM}": {
        "team": TEAM,
        "ended_at": 1790000002.0,
        "history": {
            "count": 3,
            "dropped": 1,
            "has_gap": True,
            "chunks": (
                {
                    "end": 2,
                    "size": 119,
                    "content": bytes.fromhex(
                        "28b52ffd207785030044068aa5696e64657801a474797065a7636f6d6d616e64a474696d"
                        "65cb41daac4ee0400000aa73616e64626f785f6964b46f66617465616d306e6f64653032"
                        "a370696407c4026c73a76f6d697474656400a475736572a3637764a12fa87465726d696e"
                        "616cc203005044f08acc1bc01e"
                    ),
                },
            ),
            "recent": bytes.fromhex(
                "85a5696e64657801a67374646f757494c40161c4017acd1388cd0388a76f7574636f6d65"
                "a6657869746564a9657869745f636f646502a86475726174696f6ecb3fe0000000000000"
                "86a5696e64657802a474797065a56576656e74a474696d65cb41daac4ee0800000aa7361"
                "6e64626f785f6964b46f66617465616d303030303030306e6f64653032a56576656e74a5"
                "656e646564aa656e645f726561736f6ea66b696c6c6564"
            ),
            "unfinished": ((8, 0, 1790000000.0),),
        },
    },
    f"volumes/default/{VOLUME[:12]}": {
        "id": VOLUME,
        "team": "default",
        "name": "results",
        "created_at": 1800000000.0,
        "versions": (
            {
                "number": 1,
                "snapshot_id": VERSION_1,
                "created_at": 1800000000.0,
                "size": 3 * BLOCK,
                "layers": {VOLUME_1[:12]: 300},
                "name": "first",
            },
            {
                "number": 2,
                "snapshot_id": VERSION_2,
                "created_at": 1800000001.0,
                "size": 4 * BLOCK,
                "layers": {VOLUME_1[:12]: 300, VOLUME_2[:12]: 200},
                "name": None,
                "sandbox_id": WRITER,
                "capture_id": WITH_VIEWS,
            },
        ),
        "holder": WRITER,
        "pending": PENDING,  # Its manifest is yet to be written.
    },
    "volumes/default/e0b5f6926ec5": {"id": "", "versions": ()},  # Deleted.
    f"snapshots/{VERSION_1}": _version(VERSION_1, _stack(3, VOLUME_1)),
    f"snapshots/{VERSION_2}": _version(VERSION_2, _stack(4, VOLUME_1, VOLUME_2)),
    f"snapshots/{DROPPED}": _version(DROPPED, _stack(3, VOLUME_1), "e0b5f6926ec5scnrybni"),
    f"snapshots/{WITH_VIEWS}": {
        **_BASE,
        "id": WITH_VIEWS,
        "sandbox_id": WRITER,
        "disk": _stack(1),
        "volumes": (
            {"mount": _VOLUME_MOUNTS[0], "stack": _stack(4, VOLUME_1, VOLUME_2, VIEW)},
            {"mount": _VOLUME_MOUNTS[1], "stack": _stack(3, VOLUME_1)},
        ),
    },
    f"sandboxes/{WRITER}": {
        **_SANDBOX,
        "id": WRITER,
        "snapshot_id": WITH_VIEWS,
        "settings": {"template_id": TEMPLATE, "volumes": _VOLUME_MOUNTS},
    },
}
