/* Calls on the machine as a whole: its clock, its randomness, its name and its file systems. */
#include "cgroup.h"

#include <sys/vfs.h>
#include <time.h>

#include <linux/random.h>

#include "mounts.h"

enum { MAX_SEED_SIZE = 256 };

int call_set_clock(struct connection *connection, struct reader *arguments)
{
    (void)connection;
    int64_t nanoseconds = take_integer(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    struct timespec now = {nanoseconds / 1000000000, nanoseconds % 1000000000};
    return error_of(clock_settime(CLOCK_REALTIME, &now));
}

int call_seed(struct connection *connection, struct reader *arguments)
{
    struct bytes entropy = take_bytes(arguments);
    if (!took_all(arguments) || entropy.size > MAX_SEED_SIZE)
        return EBADMSG;
    struct {
        int bits, size;
        uint8_t data[MAX_SEED_SIZE];
    } credit = {.bits = 8 * entropy.size, .size = entropy.size};
    memcpy(credit.data, entropy.data, entropy.size);
    /* Without the second step, clones would share the generator's output for up to a minute. */
    int random = connection->agent->random;
    int error = error_of(ioctl(random, RNDADDENTROPY, &credit));
    return error ?: error_of(ioctl(random, RNDRESEEDCRNG));
}

int call_set_hostname(struct connection *connection, struct reader *arguments)
{
    (void)connection;
    const char *name = take_string(arguments);
    return took_all(arguments) ? error_of(sethostname(name, strlen(name))) : EBADMSG;
}

int call_mount(struct connection *connection, struct reader *arguments)
{
    (void)connection;
    const char *source = take_string(arguments);
    const char *target = take_string(arguments);
    const char *type = take_string(arguments);
    unsigned long flags = take_integer(arguments);
    const char *options = take_string(arguments);
    return took_all(arguments) ? error_of(mount(source, target, type, flags, options)) : EBADMSG;
}

int call_unmount(struct connection *connection, struct reader *arguments)
{
    (void)connection;
    const char *target = take_string(arguments);
    int flags = take_integer(arguments);
    return took_all(arguments) ? error_of(umount2(target, flags)) : EBADMSG;
}

int call_statfs(struct connection *connection, struct reader *arguments)
{
    const char *path = take_string(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    struct statfs status;
    if (statfs(path, &status) != 0)
        return errno;
    struct buffer *out = &connection->out;
    begin_item(out, 4);
    put_integer(out, (uint32_t)status.f_type);
    put_integer(out, status.f_blocks * status.f_frsize);
    put_integer(out, status.f_bfree * status.f_frsize);
    put_integer(out, status.f_bavail * status.f_frsize);
    end_item(out);
    return 0;
}

int call_sync(struct connection *connection, struct reader *arguments)
{
    (void)connection;
    if (!took_all(arguments))
        return EBADMSG;
    sync();
    return 0;
}

int call_freeze(struct connection *connection, struct reader *arguments)
{
    const char *path = take_string(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    if (connection->frozen >= 0)
        return EBUSY;
    connection->frozen = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int error = error_of(connection->frozen) ?: error_of(ioctl(connection->frozen, FIFREEZE, 0));
    if (error)
        close_and_reset(&connection->frozen);
    else
        probe_peer(connection, FROZEN_PROBE_SECONDS);
    return error;
}

/* Counted, like a volume's freezes. It cannot fail: a guest without the cgroup has no commands. */
int call_freeze_commands(struct connection *connection, struct reader *arguments)
{
    if (!took_all(arguments))
        return EBADMSG;
    struct agent *agent = connection->agent;
    pthread_mutex_lock(&agent->lock);
    agent->command_freezes += !connection->has_frozen_commands;
    connection->has_frozen_commands = true;
    pthread_mutex_unlock(&agent->lock);
    probe_peer(connection, FROZEN_PROBE_SECONDS);
    cgroup_freeze_all();
    return 0;
}

static void thaw_commands(struct connection *connection)
{
    if (!connection->has_frozen_commands)
        return;
    struct agent *agent = connection->agent;
    pthread_mutex_lock(&agent->lock);
    if (--agent->command_freezes == 0)
        cgroup_thaw_all();
    connection->has_frozen_commands = false;
    pthread_mutex_unlock(&agent->lock);
    probe_peer(connection, 0);
}

static int thaw_path(struct connection *connection)
{
    if (connection->frozen < 0)
        return 0;
    int error = error_of(ioctl(connection->frozen, FITHAW, 0));
    close_and_reset(&connection->frozen);
    probe_peer(connection, 0);
    return error;
}

int thaw(struct connection *connection)
{
    int path_error = thaw_path(connection), volume_error = thaw_volume(connection);
    thaw_commands(connection);
    return path_error ?: volume_error;
}

int call_thaw(struct connection *connection, struct reader *arguments)
{
    return took_all(arguments) ? thaw(connection) : EBADMSG;
}
