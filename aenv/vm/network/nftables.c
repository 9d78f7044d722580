/* Runs libnftables in a thread that has a table of descriptors to itself.
 *
 * The library waits with select(), so it aborts the process if its socket's number is 1024 or more,
 * and it exits if it can get none. No Python may run in such a thread, not even a finalizer.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/close_range.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

/* nftables.py gives these in this order, so that building needs no header of the library's. */
struct library {
    void *(*ctx_new)(unsigned flags);
    int (*ctx_buffer_error)(void *context);
    int (*run_cmd_from_buffer)(void *context, const char *commands);
    const char *(*ctx_get_error_buffer)(void *context);
    void (*ctx_free)(void *context);
};

struct job {
    const struct library *nft;
    const char *rules;
    char *reason;
    size_t reason_size;
    int result;
};

static pthread_mutex_t parsing = PTHREAD_MUTEX_INITIALIZER; /* The parser has global state. */

static void *run(void *argument) {
    struct job *job = argument;
    if (syscall(SYS_close_range, 3, ~0U, CLOSE_RANGE_UNSHARE) < 0) {
        job->result = errno;
        return NULL;
    }
    pthread_mutex_lock(&parsing);
    void *context = job->nft->ctx_new(0);
    job->nft->ctx_buffer_error(context);
    job->result = job->nft->run_cmd_from_buffer(context, job->rules) ? -1 : 0;
    pthread_mutex_unlock(&parsing);
    snprintf(job->reason, job->reason_size, "%s", job->nft->ctx_get_error_buffer(context));
    job->nft->ctx_free(context); /* This may wait for the kernel to free the old rules. */
    return NULL;
}

/* Returns 0, an errno if no thread could run, or -1 with the library's reason. */
int load_rules(const struct library *nft, const char *rules, char *reason, size_t reason_size) {
    struct job job = {nft, rules, reason, reason_size, 0};
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all); /* Python's handlers write to a descriptor that the thread lacks. */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread, NULL, run, &job);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return error;
    pthread_join(thread, NULL);
    return job.result;
}
