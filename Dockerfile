# Any image with Python 3.11 or later and its venv module will do.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
# cpu or cuda
ARG VARIANT=cpu
ENV PATH=/opt/demur/bin:$PATH
# PyPI's torch brings gigabytes of CUDA libraries. pip prefers the other index's "+cpu" build.
RUN python3 -m venv /opt/demur \
    && if [ "$VARIANT" = cpu ]; then \
        pip install --no-cache-dir --no-deps \
            --extra-index-url https://download.pytorch.org/whl/cpu torch==2.13.0; \
    fi
COPY . /source
# hadolint ignore=DL3013
RUN pip install --no-cache-dir /source \
    && if [ "$VARIANT" = cuda ]; then \
        pip install --no-cache-dir --force-reinstall --no-deps onnxruntime-gpu; \
    else \
        python -c "import torch; assert not torch.version.cuda"; \
    fi

FROM ${BASE_IMAGE}
COPY --from=build /opt/demur /opt/demur
ENV PATH=/opt/demur/bin:$PATH DEMUR_HOST=0.0.0.0 DEMUR_PORT=8000 DEMUR_LOG_FORMAT=json
USER 10001:10001
# The workers share their metrics here. Nothing else is written.
VOLUME /tmp
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', os.environ['DEMUR_PORT']); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["demur"]
CMD ["serve"]
