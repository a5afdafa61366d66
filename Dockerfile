# One image for a Ray cluster's head and workers. See docs/cluster.md.
FROM rayproject/ray:2.61.0-py311-gpu

WORKDIR /home/ray/hclbr-dist
COPY --chown=ray:users . .
RUN pip install --no-cache-dir --constraint constraints.txt .
