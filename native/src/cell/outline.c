/* What a view with namespaces makes for itself to mount: copies of files, and the outline of a
 * private folder. They lie on a file system of the view's own, which goes when the view does. */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cell.h"

static void mount_own_files(void) {
    static bool mounted;
    if (!mounted)
        MUST(mount("tmpfs", STAGE "/own", "tmpfs", MS_NOSUID | MS_NODEV, "mode=755"));
    mounted = true;
}

/* A detached, read-only mount of a new file that has `contents`, and the mode and times of `path`. */
int take_copy(const char *path, const char *contents, size_t size) {
    static unsigned count;
    mount_own_files();
    char name[48];
    snprintf(name, sizeof name, STAGE "/own/%u", count++);
    struct stat real;
    MUST(lstat(path, &real));
    int file = MUST(open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    REQUIRE(MUST(write(file, contents, size)) == (ssize_t)size);
    MUST(fchmod(file, (real.st_mode & 0777) | S_IRUSR));
    MUST(futimens(file, (struct timespec[]){real.st_atim, real.st_mtim}));
    MUST(close(file));
    return take_source(name, MOUNT_READ_ONLY);
}

/* A link stays a link. All else is empty, and closed even to root. */
static void add_placeholder(int real, const struct dirent *entry, int outline) {
    const char *name = entry->d_name;
    int type = entry->d_type;
    struct stat status;
    if (type == DT_UNKNOWN && fstatat(real, name, &status, AT_SYMLINK_NOFOLLOW | AT_NO_AUTOMOUNT) == 0)
        type = IFTODT(status.st_mode);
    char target[PATH_MAX];
    ssize_t size = type == DT_LNK ? readlinkat(real, name, target, sizeof target - 1) : 0;
    target[size > 0 ? size : 0] = '\0';
    int made = size > 0         ? symlinkat(target, outline, name)
               : type == DT_DIR ? mkdirat(outline, name, 0)
                                : mknodat(outline, name, S_IFREG, 0);
    if (made < 0 && errno != EEXIST)
        die();
}

/* Makes `folder` beneath OUTLINES, with a placeholder for each entry that it has on the host. */
void outline_folder(const char *folder) {
    mount_own_files();
    char path[PATH_MAX];
    REQUIRE(snprintf(path, sizeof path, OUTLINES "%s", folder) < PATH_MAX);
    int made = create_target(path, true);
    int outline = MUST(openat(made, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    MUST(close(made));
    MUST(fchmod(outline, 0755));
    int real = open_exactly(AT_FDCWD, folder, O_RDONLY | O_DIRECTORY);
    if (real < 0 && errno != EACCES && errno != ENOENT)
        die();
    if (real >= 0) {
        DIR *listing = fdopendir(real);
        if (!listing)
            die();
        for (struct dirent *entry; errno = 0, entry = readdir(listing);)
            add_placeholder(real, entry, outline);
        if (errno)
            die();
        MUST(closedir(listing));
    }
    MUST(close(outline));
}
