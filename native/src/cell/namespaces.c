/* The namespaces that a session's commands share, and the mounts that its views share. */
#include <dirent.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "cell.h"

enum { LOOPBACK_INDEX = 1 }; /* In every network namespace. */

static void write_file(int folder, const char *name, const char *text) {
    int fd = MUST(openat(folder, name, O_WRONLY | O_CLOEXEC));
    MUST(write(fd, text, strlen(text)));
    MUST(close(fd));
}

/* `proc` is the host's /proc. The user keeps their own ids. */
void enter_user_namespace(int proc, int other_namespaces) {
    char users[32], groups[32];
    snprintf(users, sizeof users, "%u %u 1", geteuid(), geteuid());
    snprintf(groups, sizeof groups, "%u %u 1", getegid(), getegid());
    step("create a user namespace");
    MUST(unshare(CLONE_NEWUSER | other_namespaces));
    step("map the user into a user namespace");
    write_file(proc, "self/setgroups", "deny");
    write_file(proc, "self/uid_map", users);
    write_file(proc, "self/gid_map", groups);
}

static void start_loopback(void) {
    step("bring up the loopback interface");
    int fd = MUST(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    struct ifreq request = {.ifr_name = "lo", .ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING};
    MUST(ioctl(fd, SIOCSIFFLAGS, &request));
    MUST(close(fd));
    /* Root has no capabilities in here, yet expects to listen on port 80. */
    if (geteuid() == 0)
        write_file(AT_FDCWD, "/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
}

/* Port 53 of `address`, which is in network order. A route makes the address the cell's own, and
 * unlike a new address on the interface is not seen by programs that list those. -1 on failure. */
int open_name_server(uint32_t address) {
    struct {
        struct nlmsghdr header;
        struct rtmsg route;
        struct {
            struct rtattr header;
            uint32_t value;
        } attributes[2];
    } request = {
        {sizeof request, RTM_NEWROUTE, NLM_F_REQUEST | NLM_F_CREATE | NLM_F_REPLACE, 0, 0},
        {AF_INET, 32, 0, 0, RT_TABLE_LOCAL, RTPROT_STATIC, RT_SCOPE_HOST, RTN_LOCAL, 0},
        {{{RTA_LENGTH(4), RTA_DST}, address}, {{RTA_LENGTH(4), RTA_OIF}, LOOPBACK_INDEX}},
    };
    int routes = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
    if (routes < 0)
        return -1;
    bool sent = send(routes, &request, sizeof request, 0) >= 0; /* If it is refused, bind fails. */
    MUST(close(routes));
    struct sockaddr_in own = {AF_INET, htons(53), {address}, {0}};
    int fd = sent ? socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0) : -1;
    if (fd < 0 || bind(fd, (struct sockaddr *)&own, sizeof own) == 0)
        return fd;
    MUST(close(fd));
    return -1;
}

/* A socket that gets the packets with which the kernel refuses a TCP connection over IPv4: a reset
 * with the sequence number 0. -1 on failure. */
int open_refusals(void) {
    enum { SEQUENCE_AT = 4, FLAGS_AT = 13, RESET_AND_ACK = 0x14 };
    struct sock_filter code[] = {
        BPF_STMT(BPF_LDX | BPF_B | BPF_MSH, 0), /* Where TCP's header begins. */
        BPF_STMT(BPF_LD | BPF_B | BPF_IND, FLAGS_AT),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, RESET_AND_ACK, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_IND, SEQUENCE_AT),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, UINT16_MAX),
        BPF_STMT(BPF_RET | BPF_K, 0),
    };
    struct sock_fprog filter = {sizeof code / sizeof *code, code};
    int fd = socket(AF_INET, SOCK_RAW | SOCK_CLOEXEC, IPPROTO_TCP);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter) == 0)
        return fd;
    MUST(close(fd));
    return -1;
}

static void stage(const char *path, const char *type, unsigned long flags, const char *options) {
    step("mount a private %s", type);
    MUST(mkdir(path, 0755));
    MUST(mount(type, path, type, MS_NOSUID | flags, options));
}

static void stage_scratch_folder(const char *folder) {
    MUST(mkdir(folder, 0));
    MUST(chmod(folder, 01777));
}

int resize_tmp(const char *options) {
    return mount(NULL, STAGE "/scratch", NULL, MS_REMOUNT | MS_NOSUID | MS_NODEV, options);
}

void enter_cell_namespaces(const char *tmp_options) {
    step("open /proc");
    int proc = MUST(open("/proc", O_PATH | O_CLOEXEC));
    enter_user_namespace(proc, CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC);
    MUST(close(proc));
    start_loopback();

    /* A mount that the host makes later would arrive writable, so none may arrive. */
    step("make the mounts private");
    MUST(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
    MUST(mount("tmpfs", STAGE, "tmpfs", MS_NOSUID | MS_NODEV, "mode=755"));
    MUST(mkdir(STAGE "/closed-folder", 0));
    MUST(mkdir(STAGE "/own", 0));
    MUST(mknod(STAGE "/closed-file", S_IFREG, 0));
    /* One file system, so that one size bounds both. */
    stage(STAGE "/scratch", "tmpfs", MS_NODEV, tmp_options);
    stage_scratch_folder(STAGE "/scratch/tmp");
    stage_scratch_folder(STAGE "/scratch/shm");
    stage(STAGE "/pts", "devpts", MS_NOEXEC, "newinstance,ptmxmode=0666,mode=620");
}

/* The host's root owns the kernel's files in /proc, and can write or chmod them with no
 * capability at all. Only the folders of processes stay writable for that user. */
static void seal_kernel_files(void) {
    step("make the kernel's files in /proc read-only");
    MUST(chdir(STAGE "/proc"));
    DIR *folder = opendir(".");
    if (!folder)
        die();
    for (struct dirent *entry; errno = 0, entry = readdir(folder);)
        if (entry->d_type != DT_LNK && !strchr(".0123456789", entry->d_name[0]))
            MUST(mount(entry->d_name, entry->d_name, NULL, MS_BIND, NULL));
    if (errno)
        die();
    MUST(closedir(folder));
    MUST(chdir("/"));
    restrict_mount(STAGE "/proc", MOUNT_READ_ONLY | MOUNT_RECURSIVE);
    make_mount_writable(STAGE "/proc");
}

/* In a user namespace, the kernel refuses a new /proc whose access times differ from the host's. */
static unsigned long access_time_flags(const char *path) {
    struct statvfs mounted;
    MUST(statvfs(path, &mounted));
    unsigned long flags = mounted.f_flag & ST_NODIRATIME ? MS_NODIRATIME : 0;
    if (mounted.f_flag & ST_NOATIME)
        return flags | MS_NOATIME;
    return mounted.f_flag & ST_RELATIME ? flags : flags | MS_STRICTATIME;
}

/* Called by PID 1, as a new /proc shows the PID namespace of whoever mounts it. */
void stage_pid_namespace(void) {
    stage(STAGE "/proc", "proc", MS_NODEV | MS_NOEXEC | access_time_flags("/proc"), NULL);
    struct stat kernel_file;
    MUST(stat(STAGE "/proc/meminfo", &kernel_file));
    if (kernel_file.st_uid == geteuid())
        seal_kernel_files();
    step("hold the PID namespace open");
    MUST(mknod(STAGE "/pid-namespace", S_IFREG, 0));
    MUST(mount(STAGE "/proc/self/ns/pid", STAGE "/pid-namespace", NULL, MS_BIND, NULL));
}

int open_pid_namespace(void) { return MUST(open(STAGE "/pid-namespace", O_RDONLY | O_CLOEXEC)); }
