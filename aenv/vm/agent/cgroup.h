/* Each command has a numbered cgroup. Whatever it starts stays in there, whichever session, parent
 * or environment that has. The cgroups have no controllers, so they limit nothing. */
#pragma once

#include "agent.h"

/* Returns a descriptor of the cgroup, which it makes if need be, or -1. */
int cgroup_open(uint64_t number);
/* Whether it has no processes, and is not frozen. */
bool cgroup_is_idle(uint64_t number);
/* Returns false while it has processes. */
bool cgroup_remove(uint64_t number);

/* The kernel does this in one step, which no fork escapes. It does not block. */
int cgroup_kill(uint64_t number);
/* Sends any signal. It may block for a few seconds, since after SIGKILL it waits for the exits. */
int cgroup_signal(uint64_t number, int signal);

/* Freezes every command, and waits a few seconds at most for them to stop. */
void cgroup_freeze_all(void);
void cgroup_thaw_all(void);
