/* Maps runs of a guest's RAM from other files that have the same bytes. remapping.py calls it.
 *
 * It is in C so that the guest, which is stopped meanwhile, never waits for Python's lock.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../isolation/tracee.h"

#define WINDOW 64 /* Pages that are compared at once. */
#define PAGEMAP_WINDOW 4096
#define PRESENT_OR_SWAPPED (3ULL << 62)
#define FILE_PAGE (1ULL << 61)

/* In pages. */
struct run {
    uint32_t start, end, file, file_start;
};

struct region {
    long address, start, end, access;
};

struct request {
    long pid, pidfd, timeout_ms, suspend_seccomp;
    const struct region *regions;
    long region_count;
    const struct run *runs; /* In order. */
    long run_count;
    int *files; /* Without any, the runs keep their files, and only their pages are unmapped. */
    long file_count;
    /* Which pages stay as they are: private ones, or those that differ from `expected`. That
     * holds the pages of all runs, end to end. */
    long keep_private;
    const char *expected;
    long remapped_runs; /* The result. */
};

struct plan {
    struct call *calls;
    long count, capacity;
    int pagemap;
    long first_entry; /* The page of the process with which `entries` begin. */
    uint64_t entries[PAGEMAP_WINDOW];
    char pages[WINDOW * PAGE_SIZE];
};

enum { ADDRESS, LENGTH, ACCESS, FLAGS, DESCRIPTOR, OFFSET };

static int add_call(struct plan *plan, struct call call) {
    if (plan->count == plan->capacity) {
        plan->capacity = 2 * plan->capacity + 1024;
        struct call *calls = reallocarray(plan->calls, plan->capacity, sizeof call);
        if (!calls)
            return -ENOMEM;
        plan->calls = calls;
    }
    plan->calls[plan->count++] = call;
    return 0;
}

static int add_pages(struct plan *plan, long address, long count, long access, long file,
                     long offset) {
    long *last = plan->count ? plan->calls[plan->count - 1].arguments : NULL;
    if (last && last[DESCRIPTOR] == file && last[ADDRESS] + last[LENGTH] == address &&
        last[OFFSET] + last[LENGTH] == offset && last[ACCESS] == access) {
        last[LENGTH] += count * PAGE_SIZE;
        return 0;
    }
    long flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    return add_call(
        plan, (struct call){SYS_mmap, {address, count * PAGE_SIZE, access, flags, file, offset}});
}

/* Returns 1, 0, or a negative errno. */
static int is_private(struct plan *plan, long address) {
    long page = address / PAGE_SIZE;
    if (page < plan->first_entry || page >= plan->first_entry + PAGEMAP_WINDOW) {
        plan->first_entry = page;
        long size = pread(plan->pagemap, plan->entries, sizeof plan->entries, page * 8);
        if (size != sizeof plan->entries)
            return size < 0 ? -errno : -ESRCH;
    }
    uint64_t entry = plan->entries[page - plan->first_entry];
    return entry & PRESENT_OR_SWAPPED && !(entry & FILE_PAGE);
}

/* Plan the part of a run that lies in a region. `expected` is for the run's first page. */
static int plan_run(struct plan *plan, struct tracee *tracee, const struct request *request,
                    struct region region, struct run run, const char *expected) {
    long start = run.start > region.start ? run.start : region.start;
    long end = run.end < region.end ? run.end : region.end;
    for (long page = start; page < end; page++) {
        long address = region.address + (page - region.start) * PAGE_SIZE;
        long offset = (run.file_start + page - run.start) * PAGE_SIZE;
        int stays;
        if (expected) {
            long place = (page - start) % WINDOW, left = end - page < WINDOW ? end - page : WINDOW;
            int result = place ? 0 : tracee_read(tracee, address, plan->pages, left * PAGE_SIZE);
            const char *wanted = expected + (page - run.start) * PAGE_SIZE;
            stays = result ?: memcmp(plan->pages + place * PAGE_SIZE, wanted, PAGE_SIZE) != 0;
        } else if (request->keep_private) {
            stays = is_private(plan, address);
        } else {
            return add_pages(plan, address, end - start, region.access, run.file, offset);
        }
        int result = stays ?: add_pages(plan, address, 1, region.access, run.file, offset);
        if (result < 0)
            return result;
    }
    return 0;
}

static int make_plan(struct plan *plan, struct tracee *tracee, const struct request *request) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%ld/pagemap", request->pid);
    if ((plan->pagemap = open(path, O_RDONLY | O_CLOEXEC)) < 0)
        return -errno;
    int result = 0;
    const char *expected = request->expected;
    for (const struct run *run = request->runs; run < request->runs + request->run_count; run++) {
        for (long at = 0; !result && at < request->region_count; at++)
            result = plan_run(plan, tracee, request, request->regions[at], *run, expected);
        if (expected)
            expected += (run->end - run->start) * PAGE_SIZE;
    }
    close(plan->pagemap);
    return result;
}

/* A kernel that is out of memory may fail an mmap after it has unmapped what was there. */
static void kill_if_unmapped(struct tracee *tracee, const struct call *failed) {
    long done;
    const long *given = failed->arguments;
    struct call check = {SYS_msync, {given[ADDRESS], given[LENGTH], MS_ASYNC}};
    if (tracee_call(tracee, &check, 1, &done) < 0)
        syscall(SYS_pidfd_send_signal, tracee->pidfd, SIGKILL, 0, 0);
}

static int map_files(struct plan *plan, struct tracee *tracee, struct request *request) {
    int *files = request->files;
    int result = tracee_prepare(tracee, plan->count, request->suspend_seccomp);
    if (result || (result = tracee_send_files(tracee, files, request->file_count)))
        return result;
    for (long at = 0; at < plan->count; at++)
        plan->calls[at].arguments[DESCRIPTOR] = files[plan->calls[at].arguments[DESCRIPTOR]];
    if ((result = tracee_call(tracee, plan->calls, plan->count, &request->remapped_runs)) &&
        request->remapped_runs < plan->count)
        kill_if_unmapped(tracee, &plan->calls[request->remapped_runs]);
    struct call closes[MAX_FILES];
    long done;
    for (long at = 0; at < request->file_count; at++)
        closes[at] = (struct call){SYS_close, {files[at]}};
    int closed = tracee_call(tracee, closes, request->file_count, &done);
    return result ?: closed;
}

/* Unlike a new mapping, this splits none. Only pages that are not private are in the plan. */
static int unmap_pages(struct plan *plan, struct tracee *tracee, struct request *request) {
    for (struct call *call = plan->calls; call < plan->calls + plan->count; call++) {
        const long *given = call->arguments;
        *call = (struct call){SYS_madvise, {given[ADDRESS], given[LENGTH], MADV_DONTNEED}};
    }
    return tracee_prepare(tracee, plan->count, request->suspend_seccomp)
               ?: tracee_call(tracee, plan->calls, plan->count, &request->remapped_runs);
}

/* Returns 0 or a negative errno. After a failure, each run is from its old file or its new one. */
int remap(struct request *request) {
    struct tracee tracee;
    struct plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return -ENOMEM;
    int result = tracee_stop(&tracee, request->pid, request->pidfd, request->timeout_ms);
    if (!result && !(result = make_plan(plan, &tracee, request)) && plan->count)
        result = (request->file_count ? map_files : unmap_pages)(plan, &tracee, request);
    tracee_release(&tracee);
    free(plan->calls);
    free(plan);
    return result;
}
