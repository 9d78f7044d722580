# shellcheck shell=bash
# Usage: bash_kernel.sh FD. Reads cells from that socket, each ended by a NUL, and answers there.
_aenv_channel=$1
shift
echo '{"type": "done"}' >&"$_aenv_channel"
while IFS= read -r -d '' -u "$_aenv_channel" _aenv_cell; do
    # Anew for each cell: bash loses a trap that returned while it was waiting for a child.
    trap - INT
    trap 'return 130 2>/dev/null' INT
    echo '{"type": "started"}' >&"$_aenv_channel"
    eval "$_aenv_cell" {_aenv_channel}>&-
    _aenv_status=$?
    ((_aenv_status == 0)) || printf \
        '{"type": "error", "name": "ExitStatus", "value": "%d", "traceback": ""}\n' \
        "$_aenv_status" >&"$_aenv_channel"
    echo '{"type": "done"}' >&"$_aenv_channel"
done
