#!/bin/sh
# Creates .venv with the Python version in .python-version, unless it has that version already.
# PYTHON, if set, names the first interpreter to try.
set -eu
read -r version < .python-version

has_version() {
    "$1" -c "import sys; sys.exit('%d.%d' % sys.version_info[:2] != '$version')" 2> /dev/null
}

list_interpreters() {
    echo "${PYTHON:-}"
    # A pyenv shim for a missing version can hide a working interpreter later in PATH.
    echo "$PATH" | tr : '\n' | while read -r directory; do
        echo "$directory/python$version"
        echo "$directory/python3"
    done
    printf '%s\n' "${PYENV_ROOT:-${HOME:-}/.pyenv}/versions/$version"*/bin/python
    uv python find --no-project "$version" 2> /dev/null || true
}

has_version .venv/bin/python && exit
interpreter=$(list_interpreters | while read -r path; do
    if has_version "$path"; then echo "$path" && break; fi
done)
if [ -z "$interpreter" ]; then
    echo "Python $version is required: run 'uv python install $version' or 'pyenv install $version'." >&2
    exit 1
fi
"$interpreter" -m venv --clear .venv
