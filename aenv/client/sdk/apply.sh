# Applies a rollout's changes in a clean copy of its task: bash apply.sh FOLDER
#
# FOLDER has `parents` and `removals`, which are lists of paths; `link-owners`, which has an owner
# and a path for each symlink; and the pieces of a tar archive.
# It exits with 65 if the changes are at fault.
# Every program is static and comes from a read-only drive, so no change can replace one.
set -euo pipefail
folder=$1
export PATH=/.aenv/bin

if [[ ${2-} != --private ]]; then
    unshare -m bash "$0" "$folder" --private
    exec rm -rf "$folder"
fi

# This shows the disk without what is mounted on it, so no path leads into /proc, /sys or /dev.
mkdir "$folder/disk"
mount -o bind / "$folder/disk"
cd "$folder/disk"

while IFS= read -r -d '' parent; do
    if [[ -L $parent ]]; then
        printf '%q is a symlink in the task\n' "${parent#.}" >&2
        exit 65
    fi
done <"$folder/parents"

xargs -0 -r rm -rf <"$folder/removals" || exit 65
for piece in "$folder"/piece-*; do
    cat "$piece"
    rm "$piece"
done | tar -x --numeric-owner || exit 65
# This tar gives every symlink to root.
while IFS= read -r -d '' owner && IFS= read -r -d '' link; do
    [[ $owner == 0:0 ]] || chown -h "$owner" "$link" || exit 65
done <"$folder/link-owners"
