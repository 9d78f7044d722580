# Signals a command and all that it started, under an agent that gives commands no cgroups.
# It uses only builtins, since a guest with a fork bomb may have no room for another process.
#
#   signal NUMBER MARK PID   exits with 3 if it finds no process
#   watch SECONDS MARK       reads the pid, and kills at the deadline unless its input ends first

MAX_PASSES=100

# Stops the process groups of the tree, until a pass over all processes finds no more.
# A group never spans two commands, and the kernel signals one in a step that no fork escapes.
stop_tree() {
    local -A members=()
    local passes=0 found=1 guess= each stat login state parent group session rest
    groups=()
    # Processes that fork and exit at once are gone before a pass reads them.
    [[ $pid && ! -e /proc/$pid ]] && kill -STOP -- "-$pid" && guess=$pid
    while ((found && passes++ < MAX_PASSES)); do
        found=0
        for each in /proc/[1-9]*; do
            [[ ${members[$each]} ]] && continue
            stat= login=
            read -rd '' stat <"$each/stat"
            read -r login <"$each/loginuid"
            read -r state parent group session rest <<<"${stat##*) }"
            # A zombie counts only if it has other threads.
            [[ $state == Z ]] && set -- "$each"/task/* && (($# < 2)) && continue
            ((group > 1 && group != PPID)) || continue
            if [[ ${members[/proc/$parent]} || $mark && $login == "$mark" ]] ||
                [[ ! $mark && $session == "$pid" ]]; then
                kill -STOP -- "-$group"
                members[$each]=1 groups[group]=-$group found=1
            fi
        done
    done
    [[ $guess && ! ${groups[guess]} ]] && kill -CONT -- "-$guess" # The pid was reused.
    ((${#groups[@]}))
}

signal_tree() {
    local rounds=0
    stop_tree || return 3
    kill "-$1" -- "${groups[@]}"
    if (($1 != 9)); then
        kill -CONT -- "${groups[@]}"
    else
        while ((rounds++ < 10)) && stop_tree; do kill -9 -- "${groups[@]}"; done
    fi
    return 0
}

# As for the agent: the command's own process runs, or another still has its output.
is_live() {
    local each login ours
    for each in /proc/[1-9]*; do
        login=
        read -r login <"$each/loginuid"
        [[ $login == "$mark" ]] || continue
        [[ ! $pid || $each == "/proc/$pid" ]] && return 0
        for ours in "/proc/$PPID"/fd/*; do
            [[ -p $ours && ($ours -ef $each/fd/1 || $ours -ef $each/fd/2) ]] && return 0
        done
    done
    return 1
}

exec 2>/dev/null
echo -1000 >/proc/self/oom_score_adj
echo -20 >/proc/self/autogroup
mark=$3 pid=$4
if [[ $1 == signal ]]; then
    signal_tree "$2"
else
    read -rt "$2" pid && read -rt "$2"
    (($? > 128)) && is_live && signal_tree 9
fi
