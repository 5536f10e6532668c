#!/usr/bin/env bash
# Installs the committed tree in three ways, each in a new environment outside the checkout, and
# trains a step there. Arguments are further interpreters to try the wheel with, such as those of
# environments that hold other releases of torch. $TORCH is the torch of the new environments.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

smoke() {
  (cd "$work" && "$1" "$root/tests/smoke.py")
}

fresh() {
  python3 -m venv "$work/$1"
  "$work/$1/bin/pip" install -q --no-compile "${TORCH:-torch}" 'setuptools>=77' ninja
  PATH="$work/$1/bin:$PATH" pip install -q --no-build-isolation "$2"
  smoke "$work/$1/bin/python"
  rm -rf "${work:?}/$1"
}

cd "$root"
python setup.py -q sdist --dist-dir "$work" bdist_wheel --dist-dir "$work"
for python in python "$@"; do
  "$python" -m pip install -q --no-deps --upgrade --target "$work/site" "$work"/*.whl
  PYTHONPATH="$work/site" smoke "$python"
done
fresh wheel "$work"/*.whl
fresh sdist "$work"/*.tar.gz
fresh git "git+file://$root"
