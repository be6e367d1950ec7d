#!/usr/bin/env bash
# Installs other projects' packages, against which slow tests run. With no argument, it installs all of them.
#   scripts/install_extras.sh [NAME…]
# Each NAME is a file in requirements/extras, whose ending says where its packages go:
#   NAME.txt     into .venv
#   NAME.apart   into .venv/extras/NAME, an environment that lies over .venv, for packages that conflict with ours
#   NAME.bare    the same, without the packages that these ask for
#   NAME.npm     into .venv/extras/NAME, from npm
#   NAME.conda   into .venv/extras/NAME, from conda-forge
#   NAME.py312   into .venv/extras/NAME, with a Python 3.12 from conda-forge, for packages that refuse an older one
set -euo pipefail
cd "$(dirname "$0")/.."

install() {
  local file=$1 folder=$2
  case $file in
    *.txt)
      flock .venv/extras/pip.lock .venv/bin/python -m pip install --quiet --no-compile --no-warn-conflicts \
        -c requirements/constraints.txt -r "$file"
      ;;
    *.apart | *.bare)
      local options=()
      [[ $file == *.apart ]] || options=(--no-deps)
      .venv/bin/python -m venv --without-pip "$folder"
      local where='import sysconfig; print(sysconfig.get_path("purelib"))'
      echo "import site; site.addsitedir('$(.venv/bin/python -c "$where")')" >"$("$folder/bin/python" -c "$where")/base.pth"
      "$folder/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts "${options[@]}" -r "$file"
      ;;
    *.npm) sed '/^#/d' "$file" | xargs npm install --global --silent --prefix "$folder" ;;
    *.conda) micromamba create --quiet --yes --prefix "$folder" --channel conda-forge --file "$file" >/dev/null ;;
    *.py312)
      micromamba create --quiet --yes --prefix "$folder" --channel conda-forge python=3.12 pip >/dev/null
      "$folder/bin/python" -m pip install --quiet --no-compile -r "$file"
      ;;
  esac
}

files=()
for name in "${@:-*}"; do
  # shellcheck disable=SC2206  # Without an argument, the name is a pattern.
  files+=(requirements/extras/$name.*)
done
mkdir -p .venv/extras
for file in "${files[@]}"; do
  name=$(basename "${file%.*}")
  folder=$PWD/.venv/extras/$name
  wanted=$(cksum <"$file")
  if [[ -f $folder/installed && $(<"$folder/installed") == "$wanted" ]]; then
    continue
  fi
  case $file in
    *.npm) installer=npm ;;
    *.conda | *.py312) installer=micromamba ;;
    *) installer=.venv/bin/python ;;
  esac
  if ! command -v "$installer" >/dev/null; then
    echo "Tests that need $name will skip: put $installer on the PATH" >&2
    continue
  fi
  echo "Installing $name." >&2
  rm -rf "$folder"
  install "$file" "$folder"
  if [[ $name == torchvision ]]; then
    # PyPI's build is for CUDA. Beside torch's CPU build its operators do not load, and describing two of them fails.
    sed -i '/register_fake("torchvision::q\?nms")/d' "$folder"/lib/*/site-packages/torchvision/_meta_registrations.py
  fi
  mkdir -p "$folder"
  echo "$wanted" >"$folder/installed"
done
