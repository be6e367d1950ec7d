# shellcheck shell=sh
# Runs in a task's repository before the model does, and removes what could give the fix away.
# $1 is the base commit, or empty for HEAD. $2 is "image" if build products that git does not track must stay.
# $3 is not empty if stdin has a patch to apply. The other arguments are git's pathspecs of the files to delete.
# It prints the id of the tree that the model starts from.
set -eu
base_commit=$1 origin=$2 has_patch=$3
shift 3
export GIT_AUTHOR_NAME=task GIT_AUTHOR_EMAIL=task@localhost GIT_COMMITTER_NAME=task GIT_COMMITTER_EMAIL=task@localhost
# Git distrusts an image's repository that another user owns. Without isolation these settings are the host user's own.
if [ -n "$(find . .git -prune ! -user "$(id -u)" 2>/dev/null)" ]; then
  git config --global --add safe.directory "$PWD" 2>/dev/null || true
fi

# Deletes caches and nested repositories, and the files that the arguments name.
clean_up() {
  find . -path ./.git -prune -o \( -name .git -o -type d \
    \( -name __pycache__ -o -name .pytest_cache -o -name .mypy_cache -o -name .ruff_cache \) \) -prune -exec rm -rf {} +
  if [ "$origin" = image ]; then
    git ls-files -z --others -- '*.pyc' '*.log' '*.patch' '*.diff' '*.orig' '*.rej' '*~' '*.swp' '*junit*.xml' |
      xargs -0 rm -f --
  fi
  if [ $# -gt 0 ]; then
    git ls-files -z --cached --others -- "$@" | xargs -0 rm -rf --
    git rm -qrf --cached --ignore-unmatch -- "$@"
  fi
}

# Makes the commit $1 the only branch, with no reflog.
start_at() {
  printf '[user]\n\tname = agent\n\temail = agent@localhost\n' >>.git/config
  git -c core.logAllRefUpdates=false update-ref refs/heads/main "$1"
  git -c core.logAllRefUpdates=false symbolic-ref HEAD refs/heads/main
}

# Files without a history get one commit, and there is nothing else to hide.
if [ ! -e .git ]; then
  git init -q
  [ -z "$has_patch" ] || git apply --whitespace=nowarn
  clean_up "$@"
  git -c core.compression=0 add -A --force
  tree=$(git write-tree)
  start_at "$(git commit-tree -m "Initial commit" "$tree")"
  echo "$tree"
  exit
fi

if [ -n "$base_commit" ] || [ "$origin" != image ]; then
  git checkout -q --force --detach "${base_commit:-HEAD}"
  [ "$origin" = image ] || git clean -qffdx
fi
base=$(git rev-parse HEAD)
tree_before=$(git write-tree)
if [ -n "$has_patch" ]; then
  git update-index -q --refresh || true
  git apply --index --whitespace=nowarn
fi
clean_up "$@"
# Earlier commits have what the patch or the clean-up took out of tracked files, so the history starts anew.
tree=$(git write-tree)
if [ "$tree" != "$tree_before" ]; then
  base=$(git commit-tree -m "Initial commit" "$tree")
  rm -f .git/shallow
fi

# A new repository gets only what the base commit reaches: no later ref, stash, reflog or loose object.
tags=$(git tag --merged "$base" --format='%(refname) %(if)%(*objectname)%(then)%(*objectname)%(else)%(objectname)%(end)')
git init -q .scrubbed
[ ! -f .git/shallow ] || cp .git/shallow .scrubbed/.git/
echo "$base" | git pack-objects -q --revs .scrubbed/.git/objects/pack/pack >/dev/null
rm -rf .git
mv .scrubbed/.git .git
rmdir .scrubbed
echo "$tags" | sed -n 's/^refs/create &/p' | git update-ref --stdin
start_at "$base"
git reset -q
rm -rf .git/logs .git/ORIG_HEAD

export GIT_INDEX_FILE=.git/start
cp .git/index "$GIT_INDEX_FILE"
git add -A
git write-tree
rm "$GIT_INDEX_FILE"
