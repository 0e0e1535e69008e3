# An image of `eaglejax serve`. This file has not been built or run: see docs/serving.md#docker.
FROM python:3.12-slim

# The CPU's kernels are compiled on first use, for the CPU that runs them.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# "cuda" or "tpu"; empty for the CPU.
ARG DEVICE=""
COPY pyproject.toml README.md LICENSE /src/
COPY configs /src/configs
COPY eaglejax /src/eaglejax
RUN pip install --no-cache-dir "/src${DEVICE:+[$DEVICE]}"

# Models and compiled programs go under .cache: mount a volume there to keep them.
RUN useradd --create-home --uid 1000 eaglejax \
    && install -d -o eaglejax -g eaglejax /home/eaglejax/.cache
USER 1000
WORKDIR /home/eaglejax

# The server refuses this host unless it gets EAGLEJAX_API_KEY or --allow-unauthenticated.
EXPOSE 8000 50051
ENTRYPOINT ["eaglejax", "serve", "--host", "0.0.0.0", "--http-port", "8000"]
