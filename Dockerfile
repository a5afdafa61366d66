# One image for a Ray cluster's head and workers. See docs/cluster.md.
FROM rayproject/ray:2.61.0-py314-gpu

WORKDIR /home/ray/hclbr-dist
COPY --chown=ray:users . .
RUN PIP_NO_CACHE_DIR=1 sh install.sh
