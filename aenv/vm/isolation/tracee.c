/* The ptrace behind tracee.h. */
#define _GNU_SOURCE
#include "tracee.h"

#include <dirent.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define TRY(call) do { int result_ = (call); if (result_ < 0) return result_; } while (0)
#define TRY_ERRNO(call) do { if ((call) < 0) return -errno; } while (0)

#define SYSCALL_INSTRUCTION "\x0f\x05"
#define CODE_SEGMENT_64 0x33
#define MAX_ERRNO 4095
#define POLL_INTERVAL_NS 20000

/* Makes the r12 calls at rbx, and traps after the last or the first that fails. One stop for each
 * call would take ten times as long. */
extern const char call_loop[] __attribute__((visibility("hidden")));
extern const char call_loop_end[] __attribute__((visibility("hidden")));
__asm__(".pushsection .rodata\n"
        "call_loop: mov (%rbx), %rax\n"
        "    mov 8(%rbx), %rdi; mov 16(%rbx), %rsi; mov 24(%rbx), %rdx\n"
        "    mov 32(%rbx), %r10; mov 40(%rbx), %r8; mov 48(%rbx), %r9\n"
        "    syscall\n"
        "    cmp $-4095, %rax; jae 1f\n"
        "    add $56, %rbx; dec %r12; jnz call_loop\n"
        "1:  int3\n"
        "call_loop_end: .popsection");

/* A message that carries descriptors. */
struct message {
    struct msghdr header;
    struct iovec vector;
    int sockets[2];
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(MAX_FILES * sizeof(int))];
};

/* What we map into the tracee. */
struct scratch {
    char code[PAGE_SIZE];
    struct message message;
    struct call calls[];
};

#define IN_SCRATCH(tracee, field) ((tracee)->scratch + (long)offsetof(struct scratch, field))

static int transfer(struct tracee *tracee, long number, long address, const void *data, size_t size) {
    struct iovec ours = {(void *)data, size}, theirs = {(void *)address, size};
    long moved = syscall(number, tracee->threads[0], &ours, 1, &theirs, 1, 0);
    return moved < 0 ? -errno : (size_t)moved == size ? 0 : -EFAULT;
}

int tracee_read(struct tracee *tracee, long address, void *data, size_t size) {
    return transfer(tracee, SYS_process_vm_readv, address, data, size);
}

static int write_to(struct tracee *tracee, long address, const void *data, size_t size) {
    return transfer(tracee, SYS_process_vm_writev, address, data, size);
}

static long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* Wait for one thread's stop. It polls, since a thread that waits for a page cannot stop. */
static int await_interrupt(pid_t thread, long deadline) {
    for (long interval = POLL_INTERVAL_NS;; interval += interval / 8) {
        siginfo_t stop = {0};
        TRY_ERRNO(waitid(P_PID, thread, &stop, WSTOPPED | WNOHANG | __WALL));
        if (stop.si_pid && stop.si_status >> 8 == PTRACE_EVENT_STOP)
            return 0;
        if (stop.si_pid) { /* A signal came first, and is its own to handle. */
            TRY_ERRNO(ptrace(PTRACE_INTERRUPT, thread, 0, 0));
            TRY_ERRNO(ptrace(PTRACE_CONT, thread, 0, stop.si_status));
        }
        if (now_ms() > deadline)
            return -ETIMEDOUT;
        usleep(interval / 1000);
    }
}

static int seize(struct tracee *tracee, pid_t thread) {
    for (int at = 0; at < tracee->thread_count; at++)
        if (tracee->threads[at] == thread)
            return 0;
    if (tracee->thread_count == MAX_THREADS)
        return -E2BIG;
    TRY_ERRNO(ptrace(PTRACE_SEIZE, thread, 0, 0));
    tracee->threads[tracee->thread_count++] = thread;
    TRY_ERRNO(ptrace(PTRACE_INTERRUPT, thread, 0, 0));
    return 0;
}

static int seize_listed(struct tracee *tracee) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/task", tracee->threads[0]);
    DIR *tasks = opendir(path);
    if (!tasks)
        return -errno;
    int result = 0;
    for (struct dirent *entry; !result && (entry = readdir(tasks));)
        if (entry->d_name[0] != '.')
            result = seize(tracee, atoi(entry->d_name));
    closedir(tasks);
    return result;
}

int tracee_stop(struct tracee *tracee, pid_t pid, int pidfd, long timeout_ms) {
    *tracee = (struct tracee){.pidfd = pidfd};
    long deadline = now_ms() + timeout_ms;
    TRY(seize(tracee, pid));
    TRY_ERRNO(syscall(SYS_pidfd_send_signal, pidfd, 0, 0, 0)); /* So the pid was still its own. */
    /* A thread may start another until it stops, so only a list of stopped ones is complete. */
    for (int stopped = 0;;) {
        TRY(seize_listed(tracee));
        if (stopped == tracee->thread_count)
            return 0;
        while (stopped < tracee->thread_count)
            TRY(await_interrupt(tracee->threads[stopped++], deadline));
    }
}

/* Run the first thread from these registers to its next trap, and return its registers there. */
static int run(struct tracee *tracee, int request, struct user_regs_struct *registers) {
    pid_t thread = tracee->threads[0];
    registers->orig_rax = -1; /* Or the kernel would restart the call that it was stopped in. */
    registers->cs = CODE_SEGMENT_64;
    registers->eflags = 0;
    TRY_ERRNO(ptrace(PTRACE_SETREGS, thread, 0, registers));
    for (long passed_on = 0;;) {
        TRY_ERRNO(ptrace(request, thread, 0, passed_on));
        /* For any thread: if it is killed, the first is not reported while others are traced. */
        siginfo_t event = {0};
        int options = WSTOPPED | WEXITED | WNOWAIT | __WALL | __WNOTHREAD;
        TRY_ERRNO(TEMP_FAILURE_RETRY(waitid(P_ALL, 0, &event, options)));
        if (event.si_pid != thread || event.si_code != CLD_TRAPPED)
            return -ESRCH;
        TRY_ERRNO(waitid(P_PID, thread, &event, WSTOPPED | WNOHANG | __WALL));
        if (event.si_status == SIGTRAP)
            break;
        passed_on = event.si_status == SIGSTOP ? SIGSTOP : 0;
        if (!passed_on && event.si_status >> 8 != PTRACE_EVENT_STOP)
            return -EFAULT;
    }
    TRY_ERRNO(ptrace(PTRACE_GETREGS, thread, 0, registers));
    return registers->rax >= -(unsigned long long)MAX_ERRNO ? (int)registers->rax : 0;
}

/* Make one call that needs no scratch. */
static int step(struct tracee *tracee, struct call call, long *result) {
    struct user_regs_struct registers = tracee->registers;
    const long *given = call.arguments;
    registers.rip = tracee->instruction, registers.rax = call.number;
    registers.rdi = given[0], registers.rsi = given[1], registers.rdx = given[2];
    registers.r10 = given[3], registers.r8 = given[4], registers.r9 = given[5];
    TRY(run(tracee, PTRACE_SINGLESTEP, &registers));
    if ((long)registers.rip != tracee->instruction + 2)
        return -EINTR; /* Somebody else sent that SIGTRAP. */
    *result = registers.rax;
    return 0;
}

/* Every process has the same vDSO, which has a `syscall` for the clocks that it cannot read. */
static int find_instruction(struct tracee *tracee) {
    char path[32], found[2];
    Elf64_auxv_t entries[64] = {0};
    snprintf(path, sizeof path, "/proc/%d/auxv", tracee->threads[0]);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    TRY_ERRNO(file);
    long count = read(file, entries, sizeof entries) / (long)sizeof *entries;
    close(file);
    const Elf64_Ehdr *ours = (void *)getauxval(AT_SYSINFO_EHDR);
    const char *place = ours ? memmem(ours, ours->e_shoff, SYSCALL_INSTRUCTION, 2) : NULL;
    for (long at = 0; place && at < count; at++)
        if (entries[at].a_type == AT_SYSINFO_EHDR) {
            tracee->instruction = entries[at].a_un.a_val + (place - (const char *)ours);
            TRY(tracee_read(tracee, tracee->instruction, found, 2));
            return memcmp(found, SYSCALL_INSTRUCTION, 2) ? -ENOEXEC : 0;
        }
    return -ENOEXEC;
}

int tracee_prepare(struct tracee *tracee, long count, bool suspend_seccomp) {
    pid_t thread = tracee->threads[0];
    uint64_t all_but_trap = ~(1ULL << (SIGTRAP - 1));
    TRY(find_instruction(tracee));
    /* None of its own code runs until it is released, which restores its filter. */
    if (suspend_seccomp)
        TRY_ERRNO(ptrace(PTRACE_SETOPTIONS, thread, 0, PTRACE_O_SUSPEND_SECCOMP));
    TRY_ERRNO(ptrace(PTRACE_GETREGS, thread, 0, &tracee->registers));
    TRY_ERRNO(ptrace(PTRACE_GETSIGMASK, thread, sizeof(uint64_t), &tracee->blocked_signals));
    tracee->is_diverted = true;
    TRY_ERRNO(ptrace(PTRACE_SETSIGMASK, thread, sizeof(uint64_t), &all_but_trap));
    long size = sizeof(struct scratch) + (count + MAX_FILES) * sizeof(struct call);
    long access = PROT_READ | PROT_WRITE | PROT_EXEC, flags = MAP_PRIVATE | MAP_ANONYMOUS;
    tracee->scratch_size = size;
    TRY(step(tracee, (struct call){SYS_mmap, {0, size, access, flags, -1}}, &tracee->scratch));
    return write_to(tracee, IN_SCRATCH(tracee, code), call_loop, call_loop_end - call_loop);
}

int tracee_call(struct tracee *tracee, const struct call *calls, long count, long *done) {
    struct user_regs_struct registers = tracee->registers;
    *done = 0;
    registers.rip = IN_SCRATCH(tracee, code);
    registers.rbx = IN_SCRATCH(tracee, calls), registers.r12 = count;
    TRY(write_to(tracee, registers.rbx, calls, count * sizeof *calls));
    int result = run(tracee, PTRACE_CONT, &registers);
    *done = count - registers.r12;
    return result == 0 && *done < count ? -EINTR : result;
}

/* Fill in a message as it must be at `address`, with room for `count` descriptors. */
static void place_message(struct message *message, long address, int count) {
    message->vector = (struct iovec){(void *)(address + offsetof(struct message, sockets)), 1};
    message->header = (struct msghdr){
        .msg_iov = (void *)(address + offsetof(struct message, vector)),
        .msg_iovlen = 1,
        .msg_control = (void *)(address + offsetof(struct message, control)),
        .msg_controllen = CMSG_LEN(count * sizeof(int)),
    };
}

int tracee_send_files(struct tracee *tracee, int *files, int count) {
    struct message message = {0};
    struct cmsghdr *control = (void *)message.control;
    long done, address = IN_SCRATCH(tracee, message), pair = IN_SCRATCH(tracee, message.sockets);
    if (count > MAX_FILES)
        return -E2BIG;
    struct call connect = {SYS_socketpair, {AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, pair}};
    TRY(tracee_call(tracee, &connect, 1, &done));
    TRY(tracee_read(tracee, pair, message.sockets, sizeof message.sockets));
    const struct call receive[] = {
        {SYS_close, {message.sockets[0]}},
        {SYS_recvmsg, {message.sockets[1], address}},
    }, finish = {SYS_close, {message.sockets[1]}};

    place_message(&message, (long)&message, count);
    *control = (struct cmsghdr){CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(control), files, count * sizeof(int));
    int sender = syscall(SYS_pidfd_getfd, tracee->pidfd, message.sockets[0], 0);
    int result = sender < 0 || sendmsg(sender, &message.header, 0) < 0 ? -errno : 0;
    if (sender >= 0)
        close(sender);

    place_message(&message, address, count);
    TRY(write_to(tracee, address, &message, sizeof message));
    int received = tracee_call(tracee, receive, 2, &done);
    TRY(tracee_call(tracee, &finish, 1, &done));
    TRY(result ?: received);
    TRY(tracee_read(tracee, address, &message, sizeof message));
    if (message.header.msg_flags & MSG_CTRUNC)
        return -EMFILE;
    memcpy(files, CMSG_DATA(control), count * sizeof(int));
    return 0;
}

void tracee_release(struct tracee *tracee) {
    pid_t thread = tracee->threads[0];
    long ignored;
    if (tracee->scratch)
        step(tracee, (struct call){SYS_munmap, {tracee->scratch, tracee->scratch_size}}, &ignored);
    if (tracee->is_diverted) {
        ptrace(PTRACE_SETREGS, thread, 0, &tracee->registers);
        ptrace(PTRACE_SETSIGMASK, thread, sizeof(uint64_t), &tracee->blocked_signals);
    }
    for (int at = 0; at < tracee->thread_count; at++)
        ptrace(PTRACE_DETACH, tracee->threads[at], 0, 0);
}
