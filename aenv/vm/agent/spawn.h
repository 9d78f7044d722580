/* Starts one program as a given user, on pipes or on a terminal of its own. */
#pragma once

#include "agent.h"

#include <sys/ioctl.h>

enum input_kind { INPUT_NULL, INPUT_PIPE, INPUT_TERMINAL };

struct plan {
    char **programs;    /* the first of these that exists is run */
    char **directories; /* in the first of these that can be entered */
    char **argv, **environment;
    uid_t uid;
    gid_t gid;
    gid_t *groups;
    size_t group_count;
    enum input_kind input;
    struct winsize size;
};

/* Takes the plan from a call's arguments. It is to be freed even if they were malformed. */
void take_plan(struct reader *arguments, struct plan *plan);
void free_plan(struct plan *plan);

/* Gives the agent's non-blocking ends of the child's standard streams, -1 where there is none.
 * `*pid` is set before the child first runs, so whoever reaps it can know whose it was.
 * If the child cannot start in the cgroup `*cgroup`, it starts without, and that is closed. */
int spawn(const struct plan *plan, int *cgroup, pid_t *pid, int ends[3], const char **failed_step);
