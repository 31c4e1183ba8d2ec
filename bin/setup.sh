# Brings .venv up to date, and sets `root` and `python`. Scripts source it with `extras` set to pip's, such as [dev].
# With CHAIRLIFT_PYTHON set, that interpreter is used as it is, and nothing is installed.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${CHAIRLIFT_PYTHON:-$root/.venv/bin/python}

find_python() {
  local candidate
  for candidate in python3 python3.12 python3.11; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "Chairlift needs Python 3.11 or later." >&2
  return 1
}

if [ -n "${CHAIRLIFT_PYTHON:-}" ]; then
  export PYTHONPATH=$root/src${PYTHONPATH:+:$PYTHONPATH}
else
  stamp=$root/.venv/installed-$( (echo "$root"; cat "$root/pyproject.toml" "$root/constraints.txt") | cksum | tr ' ' -)
  if [ ! -e "$stamp$extras" ] && [ ! -e "$stamp[dev]" ]; then
    echo "Installing into $root/.venv. This takes a few minutes, once." >&2
    if [ ! -x "$root/.venv/bin/pip" ]; then
      base=$(find_python)
      "$base" -m venv "$root/.venv"
    fi
    (cd "$root" && "$python" -m pip install --quiet --constraint constraints.txt --editable ".$extras" >&2)
    touch "$stamp$extras"
  fi
fi
