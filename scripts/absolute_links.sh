#!/usr/bin/env bash
# Rewrites a page's relative links in place, so that they work away from the repository.
#
#   $1  the repository's address on GitHub
#   $2  a tag
#   $3  the page, which lies at the repository's root
set -euo pipefail
ADDRESS=$1 TAG=$2 perl -i -pe '
  s{\]\((?!\w+:|#)([^)]+\.png)\)}{]($ENV{ADDRESS}/raw/$ENV{TAG}/$1)}g;
  s{\]\((?!\w+:|#)([^)]+)\)}{]($ENV{ADDRESS}/blob/$ENV{TAG}/$1)}g' "$3"
