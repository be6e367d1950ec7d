# shellcheck shell=sh disable=SC2317  # The functions are called by name, which shellcheck cannot follow.
# Runs in the model's sandbox, and lists the places that may hold a task's solution. leaks.py then reads those.
# $1 names one of the functions below, and the other arguments are its own.
set -u
LC_ALL=C
export LC_ALL
for program in awk find grep sed sort tr xargs; do
  command -v "$program" >/dev/null || { echo "$program is not installed in the sandbox"; exit 1; }
done
lines=$(mktemp) || exit
trap 'rm -f "$lines" "$lines.names"' EXIT

# Runs find under $root. $1 is its action for a folder of installed software, and the rest are for all other paths.
walk() {
  software=$1
  shift
  # A device that is mounted over a file passes for a file, and may never end. Only /dev/shm has real ones.
  # Git's objects are read by matching_blobs, and must not be deleted one by one.
  find "$root" "$PWD" "${root%/}/dev/shm" \
    \( -path /proc -o -path /sys -o -path /dev -o -path '*/.git/objects/*/*' \) -prune \
    -o -type d ! -path "$PWD" ! -path "$PWD/*" \
    \( -name bin -o -name sbin -o -name lib -o -name lib32 -o -name lib64 -o -name libexec -o -name include \
    -o -name share -o -name node_modules \) -prune "$software" -o "$@" 2>/dev/null
}

# Prints the folders of installed software under the root $1.
software_folders() {
  root=$1
  walk -print -name '' | sort -u
}

# Prints the files outside installed software that pass the tests of find in the arguments after the root.
other_files() {
  root=$1
  shift
  walk -prune "$@" -print | sort -u
}

# Runs find, and passes over what the sandbox's user cannot read.
search() {
  find "$@" 2>/dev/null
}

# Does the same, and writes the result to the file $1.
search_into() {
  listing=$1
  shift
  search "$@" >"$listing"
}

# Prints those of the paths that the sandbox's user may delete.
removable() {
  for path; do
    if [ -w "${path%/*}/" ]; then printf '%s\n' "$path"; fi
  done
}

# The input has lines to look for, an empty line, and installed files. Of those and the other files under the root $1,
# it prints the ones that have one of the lines, and the zip archives with a member named like a further argument.
matching() {
  cat >"$lines.names"
  sed '/^$/,$d' "$lines.names" >"$lines"
  other_files "$1" -type f >>"$lines.names"
  shift
  zip_end=$(printf 'PK\005\006')
  sed '1,/^$/d' "$lines.names" | tr '\n' '\0' | xargs -0 grep -lsF -f "$lines" -e "$zip_end" -- /dev/null |
    tr '\n' '\0' | xargs -0 grep -lsF -f "$lines" -e "$(printf '%s\n' "$@")" -- /dev/null
}

# Prints the blobs of the git folder $1, reachable or not, that have $2 to $3 bytes and one of the input's lines.
matching_blobs() {
  cat >"$lines"
  git --git-dir="$1" cat-file --batch-all-objects --batch-check 2>/dev/null |
    awk -v least="$2" -v most="$3" '$2 == "blob" && $3 >= least && $3 <= most { print $1 }' >"$lines.names"
  [ ! -s "$lines.names" ] || xargs git --git-dir="$1" --work-tree=. grep -lF -f "$lines" <"$lines.names"
}

"$@"
exit 0
