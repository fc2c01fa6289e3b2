#!/usr/bin/env bash
# Prints a comma and the extra that suits this machine's NVIDIA driver and oldest GPU, if it has any.
gpus=$(nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null) || exit 0
IFS=', ' read -r capability driver < <(sort -n <<< "$gpus")
if [ "${capability/./}" -lt 75 ]; then
  echo ,volta
elif [ "${driver%%.*}" -lt 580 ]; then
  echo ,cuda12
else
  echo ,cuda13
fi
