"""The block server, a child process that serves each stack as a plain file, and its client.

It is a process of its own so that page faults and disk reads never wait on the HTTP loop.
It may import all of `storage` but `gc`.
"""

import os

# A read through a file that was opened with these flags is speculative: nobody waits for it. It
# fails at once unless its frames are on this node, and leaves no trace.
SPECULATIVE = os.O_NOATIME | os.O_NONBLOCK

# Their caller holds the file that they name, until it releases that.
CALLS_THAT_GIVE_A_FILE = {"load", "borrow", "extend", "grow", "trace", "attach", "seal"}
CALLS_THAT_GIVE_A_FILE |= {"open_pages", "attach_slotted"}
