# shellcheck shell=bash
# Comes before every ready command. Where an image lacks the programs that the SDKs' wait_for_port,
# wait_for_url and wait_for_process call, these stand in for exactly those calls.
PATH=$PATH:/.aenv/bin
_missing() { echo "$1: command not found" >&2 && return 127; }
type ss &>/dev/null || ss() {
    [[ $* == "-Htuln sport = :"* ]] || _missing ss || return
    /.aenv/bin/netstat -tuln 2>/dev/null | /.aenv/bin/awk -v port="$4\$" '$4 ~ port'
}
type curl &>/dev/null || curl() {
    [[ $* == "-s -o /dev/null -w %{http_code} "* ]] || _missing curl || return
    /.aenv/bin/wget -S -O /dev/null "$6" 2>&1 | /.aenv/bin/awk '$1 ~ /^HTTP\// { print $2; exit }'
}
type pgrep &>/dev/null || pgrep() {
    (($# == 1)) || _missing pgrep || return
    /.aenv/bin/grep -qsE -- "$1" /proc/[0-9]*/comm
}
