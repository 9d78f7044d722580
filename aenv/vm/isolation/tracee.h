/* Stops another process, and makes system calls in it. Functions return 0 or a negative errno.
 *
 * Use a thread that ends afterwards: the kernel then lets go of whatever is still traced.
 */
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/user.h>

#define MAX_THREADS 256
#define MAX_FILES 253 /* The kernel's limit for one message. */

struct call {
    long number, arguments[6];
};

struct tracee {
    int pidfd;
    pid_t threads[MAX_THREADS]; /* The first makes the calls. */
    int thread_count;
    bool is_diverted; /* If so, the next two are what it must go on with. */
    struct user_regs_struct registers;
    uint64_t blocked_signals;
    long instruction; /* The address of a `syscall`. */
    long scratch, scratch_size;
};

/* Stop every thread. Whatever the result, `tracee_release` must follow. */
int tracee_stop(struct tracee *, pid_t, int pidfd, long timeout_ms);
/* Get ready for up to `count` calls at once. */
int tracee_prepare(struct tracee *, long count, bool suspend_seccomp);
/* Give it copies of our descriptors, and replace each with its number there. */
int tracee_send_files(struct tracee *, int *files, int count);
/* Make calls in order until one fails. `done` counts those that succeeded. */
int tracee_call(struct tracee *, const struct call *, long count, long *done);
int tracee_read(struct tracee *, long address, void *, size_t);
/* Let it go on as it was. One that was stopped by a signal stays so. */
void tracee_release(struct tracee *);
