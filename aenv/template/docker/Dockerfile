# `aenv build-docker` gathers this file's context.
FROM e2bdev/base
COPY programs /usr
COPY daemon.json /etc/docker/
COPY containerd.toml /etc/containerd/config.toml
COPY --chmod=755 start-docker /usr/local/bin/
RUN groupadd --system docker && usermod --append --groups docker user
USER user
WORKDIR /home/user
