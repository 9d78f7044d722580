/* Switches from the initramfs to the root disk, and sets up its file systems and devices. */
#include "agent.h"

#include <dirent.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>

#define TOOLS "/.aenv"

enum { DISK_WAIT_MS = 30000, MISC_MAJOR = 10 };
enum { INERT = MS_NOSUID | MS_NODEV | MS_NOEXEC };

static const struct {
    const char *source, *target, *type;
    unsigned long flags;
    const char *options;
} MOUNTS[] = {
    {"proc", "/proc", "proc", INERT, NULL},
    {"sysfs", "/sys", "sysfs", INERT, NULL},
    {"cgroup2", "/sys/fs/cgroup", "cgroup2", INERT, NULL},
    {"devtmpfs", "/dev", "devtmpfs", MS_NOSUID, "mode=755"},
    {"devpts", "/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"},
    {"shm", "/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV, "mode=1777"},
    {"mqueue", "/dev/mqueue", "mqueue", INERT, NULL},
    {"/dev/vdb", TOOLS, "ext4", MS_RDONLY | MS_NOSUID | MS_NODEV, NULL},
};

static const struct {
    const char *path, *target;
} LINKS[] = {
    {"/dev/fd", "/proc/self/fd"},
    {"/dev/stdin", "/proc/self/fd/0"},
    {"/dev/stdout", "/proc/self/fd/1"},
    {"/dev/stderr", "/proc/self/fd/2"},
};

/* Opening one of these loads its module, so the node has to be there before the driver is. */
static const struct {
    const char *path;
    unsigned minor;
    mode_t mode;
} ON_DEMAND_DEVICES[] = {
    {"/dev/fuse", 229, 0666},
    {"/dev/net/tun", 200, 0666},
    {"/dev/loop-control", 237, 0660},
};

static void warn_unless(bool success, const char *what)
{
    if (!success)
        fprintf(stderr, "aenv agent: %s: %m\n", what);
}

/* Exits on failure. That panics the kernel and ends the VMM, with the reason on its console. */
void require(bool success, const char *what)
{
    warn_unless(success, what);
    if (!success)
        exit(1);
}

void write_setting(const char *path, const char *value)
{
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    warn_unless(fd >= 0 && write(fd, value, strlen(value)) >= 0, path);
    close_and_reset(&fd);
}

static int is_module(const struct dirent *entry)
{
    const char *suffix = strrchr(entry->d_name, '.');
    return suffix && strcmp(suffix, ".ko") == 0;
}

void load_boot_modules(void)
{
    struct dirent **modules;
    int count = chdir("/modules") == 0 ? scandir(".", &modules, is_module, alphasort) : -1;
    if (count < 0)
        return; /* a kernel may have its drivers built in */
    for (int i = 0; i < count; i++) {
        const char *name = modules[i]->d_name;
        int fd = open(name, O_RDONLY | O_CLOEXEC);
        warn_unless(syscall(SYS_finit_module, fd, "", 0) == 0 || errno == EEXIST, name);
        close_and_reset(&fd);
        unlink(name); /* the initramfs is RAM */
        free(modules[i]);
    }
    free(modules);
}

static void wait_for_disk(const char *path)
{
    for (int waited = 0; access(path, F_OK) != 0; waited++) {
        require(waited < DISK_WAIT_MS, path);
        usleep(1000);
    }
}

static void switch_root(void)
{
    mkdir("/dev", 0755);
    mkdir("/root", 0755);
    require(mount("devtmpfs", "/dev", "devtmpfs", 0, NULL) == 0, "mount /dev");
    wait_for_disk("/dev/vda");
    wait_for_disk("/dev/vdb");
    /* Initialising inode tables in the background would dirty the disk of an idle guest. */
    require(mount("/dev/vda", "/root", "ext4", MS_NOATIME, "noinit_itable") == 0, "mount /dev/vda");
    umount2("/dev", MNT_DETACH);
    require(chdir("/root") == 0 && mount(".", "/", NULL, MS_MOVE, NULL) == 0 && chroot(".") == 0,
            "switch to the root disk");
}

static void populate_dev(void)
{
    for (size_t i = 0; i < COUNT(LINKS); i++)
        warn_unless(symlink(LINKS[i].target, LINKS[i].path) == 0, LINKS[i].path);
    mkdir("/dev/net", 0755);
    for (size_t i = 0; i < COUNT(ON_DEMAND_DEVICES); i++) {
        const char *path = ON_DEMAND_DEVICES[i].path;
        mknod(path, S_IFCHR, makedev(MISC_MAJOR, ON_DEMAND_DEVICES[i].minor));
        warn_unless(chmod(path, ON_DEMAND_DEVICES[i].mode) == 0, path);
    }
}

static void mount_modules(void)
{
    struct utsname kernel;
    char source[sizeof TOOLS "/lib/modules/" + sizeof kernel.release];
    uname(&kernel);
    snprintf(source, sizeof source, TOOLS "/lib/modules/%s", kernel.release);
    const char *target = source + strlen(TOOLS);
    mkdir("/lib", 0755);
    mkdir("/lib/modules", 0755);
    mkdir(target, 0755);
    warn_unless(mount(source, target, NULL, MS_BIND, NULL) == 0, target);
    write_setting("/proc/sys/kernel/modprobe", TOOLS "/bin/modprobe");
}

void enter_root_disk(void)
{
    switch_root();
    for (size_t i = 0; i < COUNT(MOUNTS); i++) {
        const char *target = MOUNTS[i].target;
        mkdir(target, 0755);
        int result =
            mount(MOUNTS[i].source, target, MOUNTS[i].type, MOUNTS[i].flags, MOUNTS[i].options);
        warn_unless(result == 0, target);
    }
    populate_dev();
    mount_modules();
}
