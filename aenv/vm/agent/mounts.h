/* <sys/mount.h>, and what some releases of glibc lack or cannot include from <linux/> beside it. */
#pragma once

#include <sys/ioctl.h>
#include <sys/mount.h>

#ifndef FIFREEZE
#define FIFREEZE _IOWR('X', 119, int)
#define FITHAW _IOWR('X', 120, int)
#endif

#ifndef BLKPG
#define BLKPG _IO(0x12, 105)
#endif

#ifndef OPEN_TREE_CLONE
#define OPEN_TREE_CLONE 1
#define OPEN_TREE_CLOEXEC O_CLOEXEC
#endif

#ifndef FSPICK_CLOEXEC
#define FSPICK_CLOEXEC 1
#define FSPICK_EMPTY_PATH 8
#endif

enum { SET_FLAG = 0, RECONFIGURE = 7 }; /* commands of fsconfig() */

#define EXT4_IOC_RESIZE_FS _IOW('f', 16, uint64_t)
