#!/bin/sh
# Start Prometheus with the first of the service's API keys. Its configuration can name a file
# that holds one key, but neither a variable nor a list. Arguments go to Prometheus.
set -eu

listed=$(printf '%s' "${DEMUR_API_KEYS:-}" | tr , '\n')
stored=$(cat "${DEMUR_API_KEYS_FILE:-/dev/null}")
# Keys are visible ASCII, so anything else, such as a byte order mark, comes between them.
key=$(printf '%s\n' "$listed" "$stored" | LC_ALL=C tr -cs '!-~' '\n' | sed -n '/./{p;q;}')

# The shipped folder is mounted read-only, so the key goes into a private folder of links to it.
folder=$(mktemp -d)
ln -s "$(cd "$(dirname "$0")" && pwd)"/* "$folder"
if [ -n "$key" ]; then
    rm "$folder/api-key"
    printf '%s\n' "$key" >"$folder/api-key"
fi
exec prometheus --config.file="$folder/prometheus.yml" "$@"
