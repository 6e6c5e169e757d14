# One image for the service, the flow and MLflow. Its context is the repository's root.
FROM python:3.11-slim
RUN apt-get update && apt-get install -y --no-install-recommends git libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home calibrant \
    && install -d -o calibrant /artifacts
COPY . /opt/calibrant
RUN pip install --no-cache-dir -c /opt/calibrant/constraints.txt '/opt/calibrant[postgres]'

USER calibrant
WORKDIR /home/calibrant
ENV CALIBRANT_HTTP_HOST=0.0.0.0 CALIBRANT_HTTP_PORT=8000 DO_NOT_TRACK=true
EXPOSE 8000
CMD ["calibrant", "serve"]
