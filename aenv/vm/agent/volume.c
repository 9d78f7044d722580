/* Volumes: each is a partition of one drive, in a numbered slot.
 *
 * The agent keeps each mount's root open, so it finds a volume whatever the guest does to its path.
 * Freezes are counted: after a restore, a new one can come before a dropped connection has thawed. */
#include "agent.h"

#include <sched.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

#include <linux/blkpg.h>

#include "mounts.h"

struct partition {
    int64_t slot;
    const char *drive;
    int64_t offset, size;
};

void init_volumes(struct agent *agent)
{
    for (size_t i = 0; i < COUNT(agent->volumes); i++)
        agent->volumes[i] = (struct volume){.lock = PTHREAD_MUTEX_INITIALIZER, .root = -1};
}

static struct volume *volume_in(struct connection *connection, int64_t slot)
{
    return slot >= 0 && slot < MAX_VOLUMES ? &connection->agent->volumes[slot] : NULL;
}

static struct volume *mounted_in(struct connection *connection, int64_t slot)
{
    struct volume *volume = volume_in(connection, slot);
    return volume && volume->root >= 0 ? volume : NULL;
}

static struct partition take_partition(struct reader *arguments)
{
    struct partition partition;
    partition.slot = take_integer(arguments);
    partition.drive = take_string(arguments);
    partition.offset = take_integer(arguments);
    partition.size = take_integer(arguments);
    return partition;
}

static int change_partition(struct partition partition, int operation)
{
    struct blkpg_partition span = {
        .start = partition.offset, .length = partition.size, .pno = partition.slot + 1};
    struct blkpg_ioctl_arg request = {.op = operation, .datalen = sizeof span, .data = &span};
    int drive = open(partition.drive, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    int error = error_of(drive) ?: error_of(ioctl(drive, BLKPG, &request));
    close_and_reset(&drive);
    return error;
}

/* Opens what was just mounted. A path that leads to "/" would still show the root disk. */
static int open_root(struct volume *volume, const char *device, const char *path)
{
    struct stat mounted, source;
    int root = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int error = error_of(root) ?: error_of(fstat(root, &mounted));
    error = error ?: error_of(stat(device, &source));
    error = error ?: mounted.st_dev == source.st_rdev ? 0 : EXDEV;
    if (error)
        close_and_reset(&root);
    volume->root = root;
    return error;
}

int call_mount_volume(struct connection *connection, struct reader *arguments)
{
    struct partition partition = take_partition(arguments);
    const char *path = take_string(arguments);
    unsigned long flags = take_integer(arguments);
    const char *options = take_string(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    struct volume *volume = volume_in(connection, partition.slot);
    connection->step = "partition";
    if (!volume)
        return ENODEV;
    int error = change_partition(partition, BLKPG_ADD_PARTITION); /* fails if the slot is taken */
    if (error)
        return error;

    char device[PATH_MAX];
    snprintf(device, sizeof device, "%s%d", partition.drive, (int)partition.slot + 1);
    connection->step = "mount";
    error = error_of(mount(device, path, "ext4", flags, options));
    if (!error && (error = open_root(volume, device, path)))
        umount2(path, MNT_DETACH);
    if (error)
        change_partition(partition, BLKPG_DEL_PARTITION);
    else
        connection->step = "";
    return error;
}

static void set_option(struct volume *volume, const char *option)
{
    int context = syscall(SYS_fspick, volume->root, "", FSPICK_CLOEXEC | FSPICK_EMPTY_PATH);
    if (syscall(SYS_fsconfig, context, SET_FLAG, option, NULL, 0) == 0)
        syscall(SYS_fsconfig, context, RECONFIGURE, NULL, NULL, 0);
    close_and_reset(&context);
}

int call_grow_volume(struct connection *connection, struct reader *arguments)
{
    struct partition partition = take_partition(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    struct volume *volume = mounted_in(connection, partition.slot);
    struct statfs status;
    int error = volume ? error_of(fstatfs(volume->root, &status)) : ENODEV;
    error = error ?: change_partition(partition, BLKPG_RESIZE_PARTITION);
    if (error)
        return error;
    uint64_t blocks = partition.size / status.f_bsize;
    /* Under noinit_itable, the kernel would fill every new inode table with zeros at once. */
    set_option(volume, "init_itable");
    error = error_of(ioctl(volume->root, EXT4_IOC_RESIZE_FS, &blocks));
    set_option(volume, "noinit_itable");
    return error;
}

int call_freeze_volume(struct connection *connection, struct reader *arguments)
{
    struct volume *volume = mounted_in(connection, take_integer(arguments));
    if (!took_all(arguments))
        return EBADMSG;
    if (!volume || connection->frozen_volume)
        return volume ? EBUSY : ENODEV;
    pthread_mutex_lock(&volume->lock);
    int error = error_of(ioctl(volume->root, FIFREEZE, 0));
    if (error == EBUSY && volume->freezes > 0)
        error = 0;
    if (!error) {
        volume->freezes++;
        connection->frozen_volume = volume;
        probe_peer(connection, FROZEN_PROBE_SECONDS);
    }
    pthread_mutex_unlock(&volume->lock);
    return error;
}

int thaw_volume(struct connection *connection)
{
    struct volume *volume = connection->frozen_volume;
    if (!volume)
        return 0;
    connection->frozen_volume = NULL;
    pthread_mutex_lock(&volume->lock);
    int error = --volume->freezes ? 0 : error_of(ioctl(volume->root, FITHAW, 0));
    pthread_mutex_unlock(&volume->lock);
    probe_peer(connection, 0);
    return error;
}

static int change_root(int folder)
{
    return error_of(fchdir(folder)) ?: error_of(chroot("."));
}

/* Makes a volume the root of this connection's thread, so that no path or link leads out of it. */
int call_enter_volume(struct connection *connection, struct reader *arguments)
{
    struct volume *volume = mounted_in(connection, take_integer(arguments));
    if (!took_all(arguments))
        return EBADMSG;
    if (!volume || connection->outer_root >= 0)
        return volume ? EBUSY : ENODEV;
    if (unshare(CLONE_FS) != 0 || (connection->outer_root = open("/", O_PATH | O_CLOEXEC)) < 0)
        return errno;
    /* A copy of the mount lacks what the guest has mounted inside. So does a detached mount, of
     * which the kernel makes no copy. */
    int flags = OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC | AT_EMPTY_PATH;
    int copy = syscall(SYS_open_tree, volume->root, "", flags);
    int error = change_root(copy >= 0 ? copy : volume->root);
    close_and_reset(&copy);
    trust_links(!error);
    return error;
}

int leave_volume(struct connection *connection)
{
    int error = connection->outer_root < 0 ? 0 : change_root(connection->outer_root);
    close_and_reset(&connection->outer_root);
    trust_links(false);
    return error;
}
