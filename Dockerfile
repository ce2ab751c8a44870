FROM python:3.11-slim AS build
RUN python -m venv /opt/rescind
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY fence fence
COPY reconciler reconciler
COPY workers workers
COPY controlplane controlplane
RUN /opt/rescind/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.11-slim
COPY --from=build /opt/rescind /opt/rescind
ENV PATH=/opt/rescind/bin:$PATH PYTHONUNBUFFERED=1
# An image built on this one puts its modules here, where `rescind worker` looks.
WORKDIR /app
# A number, since Kubernetes cannot tell that a name is not root.
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["rescind"]
CMD ["serve", "--http", "0.0.0.0:8080"]
