# `aenv build-interpreter` gathers this file's context.
FROM e2bdev/base
COPY --chown=user packages /usr/local/lib/python3.11/dist-packages
USER user
WORKDIR /home/user
# Its first import lists the fonts, which no sandbox should have to wait for.
RUN python3 -c "import matplotlib.font_manager"
COPY --chmod=a=rX server/*.py server/*.sh server/*.js \
    /usr/local/lib/python3.11/dist-packages/aenv_interpreter/
CMD ["python3", "-P", "-m", "aenv_interpreter.server"]
